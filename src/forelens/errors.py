"""The errors that a user can mend. Each message names the cause and the remedy."""


class ForelensError(Exception):
    """Base of every error that the command prints without a traceback."""


class SettingsError(ForelensError):
    """A flag, an argument or a configuration file is wrong."""


class InputError(ForelensError):
    """A file of questions, traces or corpus text can't be used."""


class ModelError(ForelensError):
    """A model can't be fetched, loaded or read correctly."""


class LensError(ForelensError):
    """A lens can't be found, or doesn't belong to the model."""


class RunError(ForelensError):
    """A run folder can't be opened or continued."""
