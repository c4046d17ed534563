"""The package's exceptions. Each message is one line that can be shown to a user."""


class CGPluginError(Exception):
    """The base class of every error that cgplugin raises deliberately."""


class InputError(CGPluginError, ValueError):
    """An argument or an input file is invalid."""


class JobMismatchError(InputError):
    """A checkpoint or a result belongs to a job with other input or settings."""


class OutputExistsError(CGPluginError, FileExistsError):
    """An output path holds an earlier result, or another job is writing to it."""


class UnstableError(CGPluginError, RuntimeError):
    """A simulation or a training run became numerically unstable."""


class ValidationError(CGPluginError, RuntimeError):
    """A command wrote all of its files, but the model did not pass its comparison."""
