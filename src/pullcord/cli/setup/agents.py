"""Chooses a command's agent and model, from its flags, the environment and `pullcord.toml`."""

import contextlib
import copy
import functools
import importlib
import logging
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from pullcord import config
from pullcord.cli.setup.assistant import Equipment, assistant
from pullcord.config.settings import LOCAL
from pullcord.core.errors import UsageError
from pullcord.core.spelling import is_typo_of
from pullcord.core.text import describe, one_line
from pullcord.journal import default_location
from pullcord.models import Model
from pullcord.models.providers.model import internals_of
from pullcord.models.providers.providers import PROVIDERS
from pullcord.runtime.api.agent import Agent

_NO_MODEL = """\
No model is chosen. Pass --model PROVIDER:NAME, or set PULLCORD_MODEL.
  Hosted: --model anthropic:NAME, openai:NAME or gemini:NAME, with the provider's key variable set.
  Local:  --model local (it needs llama.cpp), ollama:NAME, or compatible:NAME with --base-url."""
_REFERENCE = re.compile(r"(?P<module>[^\W\d][\w.]*|\S+\.py):(?P<attribute>[^\W\d][\w.]*)")
logger = logging.getLogger("pullcord")


def split_agent(words: list[str] | None, option: str | None) -> tuple[str | None, list[str]]:
    """Return the agent's name, from `--agent` or else the first word, and the remaining words."""
    words = words or []
    if option is not None or not words:
        return option, words
    if _REFERENCE.fullmatch(words[0]) or words[0] in (agents := config.load().agents):
        return words[0], words[1:]
    # The default agent has a shell, and none of the limits of the one that may have been meant.
    if meant := [name for name in agents if is_typo_of(words[0].lower(), name.lower())]:
        hint = f"did you mean the agent {meant[0]!r}?"
        logger.warning("%r is taken as part of the prompt; %s", words[0], hint)
    return None, words


def configured_model(settings: config.Config) -> str | None:
    return os.environ.get("PULLCORD_MODEL", "").strip() or settings.model


def choose_model(name: str | None, base_url: str | None, journal: str | None = None) -> Model:
    settings = config.load()
    name = name or configured_model(settings)
    if not name:
        raise UsageError(_NO_MODEL)
    if base_url is None:
        return _if_servable(settings.build_model(name, local=local_model), journal)
    if name == LOCAL or name in settings.models:
        raise UsageError(f"--base-url goes with --model PROVIDER:NAME; {name} has its own address.")
    return Model(name, base_url=base_url)


def local_model(settings: config.Config, **options: Any) -> Model:
    """Build the model `local` for a `Config`. The steward is imported only if it is used."""
    from pullcord.steward import LocalModel

    return LocalModel.from_config(settings, **options)


def _if_servable(model: Model, journal: str | None) -> Model:
    """Say what a local model lacks before the user has typed a prompt for it."""
    in_cluster = "://" in (journal or default_location())  # Then another node may serve it.
    if (hosting := internals_of(model).hosting) and not model.fallbacks and not in_cluster:
        hosting.check_servable()
    return model


def choose_agent(
    reference: str | None,
    model: str | None,
    base_url: str | None,
    journal: str | None = None,
    equipment: Equipment | None = None,
) -> Agent[Any]:
    """Load the agent that `reference` names, or the default one, on `model` if that is given."""
    if reference is None:
        return assistant(choose_model(model, base_url, journal), equipment or Equipment())
    if equipment is not None and equipment.is_asked_for:
        raise UsageError(
            f"{reference} has its own tools; --workspace and --sandbox are for the default agent."
        )
    settings = config.load()
    if reference in settings.agents or (settings.agents and not _REFERENCE.fullmatch(reference)):
        with contextlib.redirect_stdout(sys.stderr):
            agent = settings.build_agent(reference, local=local_model)
    else:
        agent = _import_agent(reference)
    if model is not None:
        agent = copy.copy(agent)
        agent.model = choose_model(model, base_url, journal)
    elif base_url is not None:
        raise UsageError(f"{reference} has a model of its own; pass --model with --base-url.")
    else:
        _if_servable(agent.model, journal)
    return agent


def import_target(reference: str) -> object:
    """Load an agent of `pullcord.toml`, or whatever `module:attribute` names."""
    if reference in config.load().agents:
        return choose_agent(reference, None, None)
    return _import(reference, "tools")


def _import_agent(reference: str) -> Agent[Any]:
    agent = _import(reference, "agent")
    if not isinstance(agent, Agent):
        raise UsageError(f"{reference} is a {type(agent).__name__}, not a pullcord.Agent.")
    return agent


def _import(reference: str, what: str) -> object:
    match = _REFERENCE.fullmatch(reference)
    if match is None:
        raise UsageError(f"Name the {what} as module:attribute, not {reference!r:.80}.")
    name, folder = match["module"], Path.cwd()
    if name.endswith(".py"):
        if not os.path.isfile(name):
            raise UsageError(f"Cannot load {reference}: there is no file {name}.")
        name, folder = Path(name).stem, Path(name).absolute().parent
    sys.path.insert(0, str(folder))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot load {reference}: {_why(error, name, folder)}") from error
    try:
        return functools.reduce(getattr, match["attribute"].split("."), module)
    except AttributeError:
        agents = [key for key, value in vars(module).items() if isinstance(value, Agent)]
        known = f"its agents are {', '.join(agents)}" if agents else "it defines no Agent"
        hint = f"; {known}" if what == "agent" else ""
        raise UsageError(f"{name} has no {match['attribute']!r}{hint}.") from None


def _why(error: BaseException, module: str, folder: Path) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
        hint = " To choose a model, use --model." if module in PROVIDERS else ""
        return f"there is no module {module!r} in {folder} or among the installed ones.{hint}"
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.name == "<module>"]
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return one_line(describe(error)) + where
