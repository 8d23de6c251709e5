"""From prediction to cause: trials that edit the state. `scoring.experiments` judges them.

design       the band of layers, and all else that a command's trials share
steering     trials: which words and positions; arms: their edits and controls; playing: the runs
thinking     modes: both ways of answering; silencing: the removal at every step
"""
