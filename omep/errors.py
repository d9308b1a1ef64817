"""What omep raises and warns."""


class OmepError(Exception):
    """The base of every error of omep's own."""


class OptionError(OmepError, ValueError):
    """A provider option has an unknown name or a bad value."""


class CompilerNotFoundError(OmepError):
    """The compiler that the options ask for is not there."""


class CompileError(OmepError):
    """A compiler rejected a region, crashed or ran out of time."""


class CompileTimeoutError(CompileError):
    """A compiler ran past ``compile_timeout``."""


class CompilerKilledError(CompileError):
    """Something else ended the compiler, so the region is not to blame."""


class CacheError(OmepError):
    """There is nowhere to put compiled code, as when the disk is full."""


class InputError(OmepError):
    """A command was given a file, a model or inputs that it cannot use."""


class CompiledModelError(OmepError):
    """A model that was compiled ahead is not trusted, is damaged, or does not fit this CPU."""


class OmepWarning(UserWarning):
    """Something runs on ONNX Runtime, or otherwise than the user asked."""
