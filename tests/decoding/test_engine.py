import copy
import random
from dataclasses import replace

import pytest
import torch
from transformers import DynamicCache

from forelens.decoding import cache_plan, kv_cache, paged_attention
from forelens.decoding.cache_plan import CachePlan, plan_cache
from forelens.decoding.engine import decode, decode_all
from forelens.decoding.jobs import Job
from forelens.decoding.paged_attention import PAGE
from forelens.errors import ModelError
from forelens.model import device as devices
from forelens.model.device import suits_onednn
from forelens.model.edits import Edit
from forelens.model.loading import load_model
from forelens.settings import Sampling
from tests.support import references
from tests.support.tiny_models import save_tiny_model, tiny_model, tiny_network, tiny_tokenizer

GREEDY, SAMPLED = Sampling(0), Sampling(0.9, 0.95, 20)


def mixed_jobs(count=12, longest=70, **fields):
    draw = random.Random(0)
    opening = draw.choices(range(700), k=5)
    return [
        Job(
            opening + draw.choices(range(700), k=draw.randint(1, 40)),
            draw.randint(1, longest),
            seed,
            **fields,
        )
        for seed in range(count)
    ]


def written(model, jobs, sampling=SAMPLED, **options):
    return [[b.output_ids for b in job] for job in decode_all(model, jobs, sampling, **options)]


def with_plain_cache(model):
    cache_plan._plans[model] = CachePlan(None)
    return model


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("architecture", ["qwen3", "llama", "gemma2", "gpt2"])
def test_greedy_text_equals_generate(architecture, paged, device):
    model, jobs = tiny_model(architecture, device), mixed_jobs(5, 45)
    model = model if paged else with_plain_cache(model)
    ours = written(model, jobs, GREEDY, rows=3)
    assert (plan_cache(model).layout is not None) == paged
    assert ours == [
        [references.greedy(model.network, j.prompt_ids, j.max_new_tokens)] for j in jobs
    ]


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
def test_stepped_log_probs_equal_one_full_pass(dtype, gap, paged, device):
    tokenizer = tiny_tokenizer()
    model = load_model(tiny_network("gemma2", tokenizer).to(device, dtype), tokenizer)
    model = model if paged else with_plain_cache(model)
    jobs = [Job(model.probe_ids(length), score_from=first) for length, first in [(70, 1), (40, 9)]]
    for job, (branch,) in zip(jobs, decode_all(model, jobs, GREEDY), strict=True):
        plain = references.log_probs(model.network, job.prompt_ids)[job.score_from - 1 :]
        torch.testing.assert_close(torch.tensor(branch.log_probs), plain, atol=gap, rtol=0)
    assert (plan_cache(model).layout is not None) == paged


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_a_window_in_the_config_counts_only_where_the_model_applies_it(architecture):
    model = tiny_model(architecture, sliding_window=80)
    ids = model.probe_ids(200)
    with torch.no_grad():
        full = model.network(torch.tensor([ids])).logits[0].log_softmax(-1)
    ((branch,),) = decode_all(model, [Job(ids, score_from=1)], GREEDY)
    assert branch.log_probs == pytest.approx(full[range(199), ids[1:]].tolist(), abs=1e-3)


@pytest.mark.parametrize(("bias", "kept_as"), [(0, torch.float16), (120, torch.float32)])
def test_attention_scores_in_the_thousands_get_a_wider_cache(bias, kept_as):
    # The last dimension of a head then hardly rotates, so the bias adds the same to every score.
    rotation = {"rope_type": "default", "rope_theta": 1e12}
    network = tiny_network("qwen2", tiny_tokenizer(), head_dim=64, rope_parameters=rotation)
    network.set_attn_implementation("sdpa")
    attention = network.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.weight.data[63::64], projection.bias.data[63::64] = 0, bias
    model = load_model(network.bfloat16(), tiny_tokenizer())
    assert plan_cache(model).layout[0].dtype == kept_as


def test_samples_do_not_depend_on_batch_or_order(device):
    model, jobs = tiny_model(device=device), mixed_jobs()
    alone = written(model, jobs, rows=1)
    assert written(model, jobs, rows=4) == alone
    assert written(model, jobs[::-1])[::-1] == alone
    assert (
        written(model, [Job(jobs[0].prompt_ids, 30, seed) for seed in (1, 2)])[0]
        != written(model, [Job(jobs[0].prompt_ids, 30, 2)])[0]
    )


def steps_taken(model, jobs, sampling=GREEDY, **options):
    return sum(map(bool, decode(model, jobs, sampling, stop_ids=set(), **options)))


@pytest.fixture
def no_guesses(monkeypatch):
    monkeypatch.setattr("forelens.decoding.sampling.MOST_GUESSES", 0)


def test_finished_rows_are_refilled_while_a_long_one_runs(no_guesses):
    jobs = [Job([1, 2], 60), *[Job([3, 4], 5)] * 12]
    assert steps_taken(tiny_model(), jobs, rows=2) == 60


@pytest.mark.parametrize(
    ("architecture", "sampling"), [("qwen3", Sampling(0.15, 0.9)), ("gemma2", GREEDY)], ids=str
)
def test_guessed_tokens_save_steps_and_change_no_text(architecture, sampling, device, monkeypatch):
    model = tiny_model(architecture, device, initializer_range=0.3, tie_word_embeddings=True)
    edit = Edit.add({1: torch.ones(32)}, range(50, 70))
    jobs = [*mixed_jobs(2, 150), Job([5, 6], 150, edits=[edit], score_from=1)]
    stop_ids = {written(model, jobs, sampling, stop_ids=set())[0][0][-1]}
    guessed = decode_all(model, jobs, sampling, stop_ids=stop_ids)
    steps = steps_taken(model, jobs, sampling)
    monkeypatch.setattr("forelens.decoding.sampling.MOST_GUESSES", 0)
    assert [[b.output_ids for b in job] for job in guessed] == written(
        model, jobs, sampling, stop_ids=stop_ids
    )
    assert steps < 0.9 * steps_taken(model, jobs, sampling)


def test_what_rows_have_in_common_is_computed_and_stored_once(monkeypatch):
    model, fed, pages = tiny_model(), [], []
    opening, step = model.probe_ids(3 * PAGE + 5), kv_cache.PagedCache.step
    endings = [[1, 2, 3, 9], [1, 2, 4, 9], [1, 2, 9], [7, 9], [1, 2, 3, 9]]
    jobs = [Job(opening + ending, 1, seed, [None] * 3) for seed, ending in enumerate(endings)]
    alone = [written(model, [job])[0] for job in jobs]

    def watched(cache, feeds, hooks):
        fed.append(sum(len(feed.tokens) for feed in feeds))
        pages.append(cache._table.touched - 1)
        return step(cache, feeds, hooks)

    monkeypatch.setattr(kv_cache.PagedCache, "step", watched)
    assert written(model, jobs) == alone
    # The opening, then 1, 2, 3, 4 and 7; then the last token of each of the 15 rows.
    assert (sum(fed), pages[-1]) == (len(opening) + 5 + 15, 3 + 15)


def test_a_job_goes_on_from_what_it_had_written(device):
    model, jobs = tiny_model(device=device), mixed_jobs(6, 90)
    whole = written(model, jobs)
    cuts = [
        replace(job, begun=[ids[: 9 * n]])
        for n, (job, (ids,)) in enumerate(zip(jobs, whole, strict=True))
    ]
    assert written(model, cuts) == whole
    finished = [replace(job, begun=ids) for job, ids in zip(jobs, whole, strict=True)]
    assert (written(model, finished), len(list(decode(model, finished, SAMPLED)))) == (whole, 1)


@pytest.mark.parametrize("architecture", ["smollm3", "qwen3", "qwen2", "gemma2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loaded_model_holds_its_weights_once_and_gives_them_back(architecture, dtype, tmp_path):
    folder = save_tiny_model(tmp_path, architecture, hidden_size=128, intermediate_size=256)
    model, plain = (load_model(folder, device="cpu", dtype=dtype) for _ in range(2))
    if not suits_onednn(model.head.weight):
        pytest.skip("weights are packed only for oneDNN")
    weights, jobs = plain.network.state_dict(), mixed_jobs(3)
    expected = written(plain, jobs)
    assert written(model, jobs) == expected
    kept = {name for name, weight in model._network.named_parameters() if weight.numel()}
    assert not any(name.endswith("_proj.weight") for name in kept)
    torch.testing.assert_close(model.network.state_dict(), weights, rtol=0, atol=0)
    assert written(model, jobs) == expected


def test_a_torch_without_onednns_private_names_uses_the_plain_product(monkeypatch):
    expected = written(tiny_model(), mixed_jobs(3))
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    for name in ("cpu_has_onednn", "cpu_has_bfloat16"):
        monkeypatch.setattr(f"forelens.model.device.{name}", getattr(devices, name).__wrapped__)
    assert written(tiny_model(), mixed_jobs(3)) == expected


def test_a_stop_token_ends_a_row_and_is_kept():
    model = tiny_model()
    ((free,),) = written(model, [Job([1, 2], 20)], stop_ids=set())
    ((branch,),) = decode_all(model, [Job([1, 2], 20)], SAMPLED, stop_ids={free[6], 1})
    assert (branch.output_ids, branch.ending) == (free[: free.index(free[6]) + 1], "stop")


def test_the_context_ends_a_row():
    model = tiny_model("gpt2", max_position_embeddings=48)
    ((branch,),) = decode_all(model, [Job([5] * 40, 100)], GREEDY, stop_ids=set())
    assert (len(branch.output_ids), branch.ending) == (8, "length")


@pytest.mark.parametrize("edited", [False, True])
def test_eviction_from_a_small_cache_changes_nothing(edited, monkeypatch, device):
    model = tiny_model(device=device)
    edits = (None, Edit.add({1: torch.ones(32)}, range(4, 90))) if edited else (None,)
    jobs = mixed_jobs(8, 300, edits=edits)
    roomy = written(model, jobs, stop_ids=set())
    refusals, can_step = [], kv_cache.PagedCache.can_step

    def watched(*arguments):
        refusals.append(not can_step(*arguments))
        return not refusals[-1]

    monkeypatch.setattr(kv_cache, "HEADROOM", 0)
    monkeypatch.setattr(kv_cache.PagedCache, "can_step", watched)
    monkeypatch.setattr(CachePlan, "affordable_tokens", lambda *_: 450 + 450 * edited)
    assert written(model, jobs, stop_ids=set()) == roomy
    assert any(refusals)


def test_running_out_of_memory_shrinks_the_batch_and_goes_on(monkeypatch):
    model, jobs = tiny_model(), mixed_jobs()
    expected, step, failures = written(model, jobs), kv_cache.PagedCache.step, []

    def cramped(cache, feeds, hooks):
        if len(cache._table.rows) > 3 and max(feed.start for feed in feeds) > 45:
            failures.append(len(feeds))
            raise torch.OutOfMemoryError
        return step(cache, feeds, hooks)

    monkeypatch.setattr(kv_cache.PagedCache, "step", cramped)
    assert written(model, jobs) == expected
    assert len(failures) == 2


@pytest.mark.parametrize("ending", ["stop", "length"])
def test_running_out_of_memory_as_a_row_ends_adds_nothing_to_it(ending, monkeypatch):
    model, jobs = tiny_model(), [Job([1, 2], 9), Job([3, 4], 20)]
    (free,), _ = written(model, jobs, stop_ids=set())
    stop_ids = {free[4]} if ending == "stop" else set()
    expected = decode_all(model, jobs, SAMPLED, stop_ids=stop_ids)
    assert expected[0][0].ending == ending

    def cramped_once(*_):
        monkeypatch.undo()
        raise torch.OutOfMemoryError

    monkeypatch.setattr(kv_cache.PagedCache, "remove", cramped_once)
    assert decode_all(model, jobs, SAMPLED, stop_ids=stop_ids) == expected


def test_a_plain_cache_leaves_memory_to_work_in(monkeypatch):
    model, computed = tiny_model("gpt2"), DynamicCache()
    model.forward(model.padded([[1]]), computed)
    bytes_each = sum(layer.keys.nbytes + layer.values.nbytes for layer in computed.layers)
    monkeypatch.setattr(cache_plan, "free_bytes", lambda _: 1000 * bytes_each)
    assert CachePlan(None).affordable_tokens(model) == 500


def test_no_memory_at_all_is_explained(monkeypatch):
    model = tiny_model()
    written(model, mixed_jobs(1))
    monkeypatch.setattr(kv_cache.PagedCache, "step", lambda *_: torch.empty(2**60, dtype=bool))
    with pytest.raises(ModelError, match="Memory ran out"):
        written(model, mixed_jobs())


def test_a_fast_step_that_is_wrong_is_not_used(monkeypatch, capsys):
    monkeypatch.setattr(paged_attention, "hidden_keys", lambda q, k, _: k > q[:, None] + 9)
    model, jobs = tiny_model(), mixed_jobs(2)
    ours = written(model, jobs, GREEDY)
    assert ours == [
        [references.greedy(model.network, j.prompt_ids, j.max_new_tokens)] for j in jobs
    ]
    assert "transformers' own cache" in capsys.readouterr().err


def test_the_users_model_comes_back_unchanged(device):
    import forelens as fl

    tokenizer = tiny_tokenizer()
    network = tiny_network("qwen3", tokenizer).to(device).train()

    def condition():
        modules = [
            (n, type(m), m.training, len(m._forward_hooks)) for n, m in network.named_modules()
        ]
        flags = [(weight.requires_grad, weight.grad) for weight in network.parameters()]
        return modules, flags, network.config.to_dict(), network.config._attn_implementation

    before, weights = condition(), copy.deepcopy(network.state_dict())
    lens = fl.fit_jacobian(network, ["many words " * 12], tokenizer=tokenizer)
    traces = fl.generate(network, ["Why?"], tokenizer=tokenizer, max_new_tokens=60)
    assert len(fl.read(network, traces, [lens], tokenizer=tokenizer))
    assert condition() == before
    torch.testing.assert_close(network.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.real_model
def test_smollm2_writes_what_generate_writes(smollm2):
    from forelens.questions.question_set import load_questions, take_evenly

    prompts = [smollm2.chat.prompt_ids(q) for q in take_evenly(load_questions().questions, 3)]
    ours = written(smollm2, [Job(prompt, 16) for prompt in prompts], GREEDY)
    assert ours == [[references.greedy(smollm2.network, prompt, 16)] for prompt in prompts]
