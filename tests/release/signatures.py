import inspect

_OPEN_ENDED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def parameters(function):
    """Each parameter's position and its default, if it has them. One with no keyword is `#N`."""
    described = {}
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind not in _OPEN_ENDED:
            described[each.name if each.kind != each.POSITIONAL_ONLY else f"#{position}"] = {
                "position": None if each.kind == each.KEYWORD_ONLY else position,
                "default": None if each.default is each.empty else repr(each.default),
            }
    return described
