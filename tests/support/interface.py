"""Describes signatures, command-line options and operators as JSON, so that two versions can be compared."""

import inspect

import torch


def describe_parameters(function):
    """Each parameter's name, kind and default. It is None for what has no signature, such as a constant."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[each.name, each.kind.name, describe_default(each)] for each in parameters]


def describe_default(parameter):
    if parameter.default is parameter.empty:
        return None
    return "a function" if inspect.isfunction(parameter.default) else repr(parameter.default)


def describe_commands(parser):
    """The options of each command, and its positional arguments under the names "#0", "#1" and so on."""
    (commands,) = parser._subparsers._group_actions
    described = {}
    for name, command in commands.choices.items():
        positional = [action for action in command._actions if not action.option_strings]
        actions = {f"#{index}": action for index, action in enumerate(positional)} | command._option_string_actions
        described[name] = {
            flag: {"nargs": action.nargs, "required": action.required, "choices": list(action.choices or ())}
            for flag, action in actions.items()
        }
    return described


def operator_schemas():
    """Those of `torch.ops.humming`, without the private ones."""
    schemas = map(str, torch._C._jit_get_all_schemas())
    return sorted(text for text in schemas if text.startswith("humming::") and not text.startswith("humming::_"))
