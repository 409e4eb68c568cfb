"""All that a user's program can depend on, as {owner: {part: description}}."""

import importlib
import inspect
import json
import re
import urllib.request

import click
import msgspec
import yaml
from prometheus_client.parser import text_string_to_metric_families

from omni_coordinator.cli import main as coordinator_command
from omni_head.cli import main as head_command
from omni_head.http.openai import bodies
from omni_head.http.routes import ROUTES
from omni_pipeline.config import catalog, spec
from omni_replica.cli import main as replica_command

REQUIRED = "required"
PACKAGES = ("omni_head", "omni_loadbalancer", "omni_pipeline", "omni_replica", "omni_replica.payload")
_NOT_MADE_BY_USERS = ("ChunkStream", "Request")
_BODIES = ("Chat", "Completion", "Embedding", "Image", "ImageEdit", "Speech", "Transcription")


def breaks(released, current):
    """What would stop a program that was written against the release."""
    problems = []
    for owner, parts in released.items():
        if owner not in current:
            problems.append(f"{owner} is gone")
            continue
        for part, before in parts.items():
            if (now := current[owner].get(part)) is None:
                problems.append(f"{owner}: {part} is gone")
            elif now != before and not (before == REQUIRED and now.startswith("default")):
                problems.append(f"{owner}: {part} was {before}, and is {now}")
        added = (part for part, now in current[owner].items() if now == REQUIRED and part not in parts)
        problems += [f"{owner}: {part} is new, and required" for part in added]
    return problems


def of_the_code(root):
    surface = {"routes": {f"{method} {re.sub('{.*?}', '*', path)}": "exists" for method, path, _ in ROUTES}}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            surface |= _of_a_class(f"{package.__name__}.{name}", getattr(package, name))
    commands = {"omni-coordinator": coordinator_command, "omni-replica": replica_command}
    commands |= {f"omni-head {name}": command for name, command in head_command.commands.items()}
    surface |= {name: _of_a_command(command) for name, command in commands.items()}
    for name in _BODIES:
        body = getattr(bodies, f"{name}Body")
        surface[f"{name} request"] = _of_fields(body) | {f"{each} is known": "yes" for each in body.inert}
        surface[f"{name} request"] |= {f"{each} is known": "yes" for each in body.__struct_fields__}
    for name, keys in {
        "top": spec.PipelineSpec,
        "stage": spec.StageSpec,
        "autoscale": spec.Autoscale,
    }.items():
        surface[f"pipeline file: {name}"] = _of_fields(keys)
    surface["pipeline file: top"] |= dict.fromkeys(spec.INHERITED_KEYS, "inherited by stages")
    surface["bundled pipelines"] = {path.stem: "exists" for path in root.glob("pipeline/*/bundled/*.yaml")}
    values = yaml.safe_load((root / "charts/omnifleet/values.yaml").read_text())
    return surface | {"Helm values": dict.fromkeys(_paths(values), "exists")}


def of_the_engines(root):
    """Imports every engine, and so torch."""
    targets = {
        f"engine {name}, task {task}": catalog.engine_class_name(name, task)
        for name, engine in catalog.BUILTIN_ENGINES.items()
        for task in engine.tasks
    }
    for path in root.glob("models/*/*/pipeline.yaml"):
        targets |= {f"engine {each}": each for each in re.findall(r"omni_models[\w.]+:\w+", path.read_text())}
    surface = {}
    for owner, target in targets.items():
        module, _, name = target.partition(":")
        stage = getattr(importlib.import_module(module), name)
        surface[owner] = {f"honours {each}": "yes" for each in stage.honours}
        surface[owner] |= {name: text for name, text in _of_a_call(stage).items() if "position" not in name}
    return surface


def of_a_running_head(head):
    """Give it a head that has served a request."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{head.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    surface = {
        f"metric {family.name}": {"type": family.type}
        | {f"label {label}": "exists" for sample in family.samples for label in sample.labels}
        for family in families
    }
    for path in ("/ready", "/v1/models", "/admin/fleet", "/admin/replicas", "/admin/stories"):
        surface[f"GET {path}"] = dict.fromkeys(_paths(head.call(path)[1]), "exists")
    return surface


def _of_a_class(owner, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("omni_")]
    source = "".join(map(inspect.getsource, ours))
    names = {*re.findall(r"self\.(\w+)(?:: [^=]+)? = ", source)}
    names.update(name for base in ours for name in (*vars(base), *inspect.get_annotations(base)))
    names = sorted(name for name in names if re.fullmatch(r"[a-z]\w*|__a?(enter|iter)__", name))
    surface = {owner: dict.fromkeys(names, "exists")}
    if issubclass(kind, Exception):
        surface[owner] |= {f"is a {base.__name__}": "yes" for base in ours} | {
            "code": getattr(kind, "code", "")
        }
    has_own_constructor = kind.__init__ is not Exception.__init__
    if has_own_constructor and kind.__name__ not in _NOT_MADE_BY_USERS:
        surface[f"{owner}()"] = _of_a_call(kind)
    for name in names:
        if inspect.isroutine(method := getattr(kind, name, None)) and callable(method):
            waits = inspect.iscoroutinefunction(method)
            surface[f"{owner}.{name}()"] = _of_a_call(method) | {"is async": str(waits)}
    return surface


def _of_a_call(function):
    parts = {}
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            parts[each.kind.description] = "exists"
            continue
        parts[each.name] = REQUIRED if each.default is each.empty else _default(each.default)
        if each.kind is not each.KEYWORD_ONLY:
            parts[f"position {position}"] = each.name
    return parts


def _of_a_command(command):
    parts = {}
    for each in command.params:
        if not getattr(each, "hidden", False):
            info = each.to_info_dict()
            # Nobody types an argument's name, so it does not matter if it becomes plural.
            names = [each.name.removesuffix("s")] if each.nargs == -1 else [*each.opts, *each.secondary_opts]
            for flag in names:
                parts[flag] = REQUIRED if each.required else _default(info["default"])
                if each.envvar:
                    parts[f"{flag} variable"] = each.envvar
                if isinstance(each.type, click.Choice):
                    parts |= {f"{flag} {choice}": "allowed" for choice in each.type.choices}
    return parts


def _of_fields(struct):
    parts = {}
    for field in msgspec.structs.fields(struct):
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        parts[field.name] = REQUIRED if field.required else _default(default)
        for choices in re.findall(r"Literal\[(.*?)\]", str(field.type)):
            parts |= {f"{field.name} {choice}": "allowed" for choice in choices.split(", ")}
    return parts


def _default(value):
    """A value that is not plain data is named by its type."""
    return f"default {json.dumps(value, default=lambda other: type(other).__name__)}"


def _paths(content, prefix=""):
    if isinstance(content, list):
        for each in content:
            yield from _paths(each, prefix)
    elif isinstance(content, dict):
        for key, value in content.items():
            yield prefix + key
            yield from _paths(value, f"{prefix}{key}.")
