"""What scoring and grading know of English: its stop words, and its stems."""

from Stemmer import Stemmer

stem = Stemmer("english", maxCacheSize=0).stemWord

_BY_ROLE = {
    "articles and quantifiers": """the all any both each either enough every few less least many
        more most much neither none other others another own same several some such""",
    "pronouns": """you your yours yourself yourselves him his himself she her hers herself its
        itself our ours ourselves they them their theirs themselves mine myself this that these
        those anyone anything everyone everything someone something nothing""",
    "question words": "what which who whom whose when where why how whether whatever",
    "prepositions": """about above across after against along among around before behind below
        beside between beyond down during except for from inside into near off onto out outside
        over per since than through throughout toward towards under until upon via with within
        without""",
    "conjunctions": "and but nor yet because although though unless whereas while",
    "auxiliaries": """are was were been being has have had having does did doing done can cannot
        could may might must shall should will would let""",
    "stems of contractions": """aren isn wasn weren hasn haven hadn don doesn didn couldn
        shouldn wouldn""",
    "adverbs": """not again already also always else even ever here there hence however just
        maybe never now often once only perhaps quite rather really still then therefore thus too
        very""",
    "fillers": "yes okay hmm well",
}

STOP_WORDS = frozenset(word for words in _BY_ROLE.values() for word in words.split())
