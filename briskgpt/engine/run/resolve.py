"""A run's settings, as a function of what was given, what was saved, the model and the data.

Nothing here prints, or reads a file. It makes no difference whether a value was given as a flag,
in a config file or in Python.
"""

import math
from dataclasses import fields, replace

from briskgpt.data.batches import Batches
from briskgpt.data.tokens import Dataset
from briskgpt.engine.flags import convert, settings_of
from briskgpt.engine.run.defaults import Values, unless_given, with_schedule, with_steps
from briskgpt.engine.run.state import RunState
from briskgpt.engine.settings import Settings
from briskgpt.errors import UserError
from briskgpt.formats.older import runs as older
from briskgpt.model.build import ARCHS
from briskgpt.model.bundle import Bundle

SMALL_SET = 100_000_000  # tokens; past this a fine-tune is more like pretraining
# With all of these given, as in nanoGPT's configs, a loaded model gets nanoGPT's defaults.
RECIPE = {"batch_size", "gradient_accumulation_steps", "max_iters", "learning_rate"}
ONE_OFF = ("out_dir", "init_from", "overwrite", "eval_only", "profile")  # a resume drops them
FIXED = """optimizer objective depth lora_rank lora_alpha lora_targets add_tokens embedding_lr_share
layer_lr_decay average decay_to_start""".split()


def saved(stored: Values) -> Values:
    known, config = settings_of(Settings), stored.get("config", {})
    return {k: convert(known[k], v) for k, v in config.items() if k in known and k not in ONE_OFF}


def changed(given: Values, stored: Values) -> Values:
    """The given settings that differ from the checkpoint's."""
    before = saved(stored)
    return {name: value for name, value in given.items() if before.get(name, value) != value}


def over_saved(given: Values, stored: Values, alone: bool) -> Settings:
    """What is known before the model and the data: the given settings, over any saved ones."""
    if not stored:
        s = Settings(**given)
    else:
        unsharded = {"shard": False} if alone else {}  # there is nobody to share the model with
        values: Values = {**saved(stored), **unsharded, **given, "init_from": "resume"}
        s = Settings(**values)
        for name in FIXED:
            if getattr(s, name) != (before := saved(stored).get(name, getattr(Settings, name))):
                raise UserError(
                    f"The run has {name}={before}, which resuming cannot change. Start a new run "
                    f"from its weights: --init_from={s.out_dir} and a new --out_dir."
                )
    s.check()
    return s


def resolve(
    s: Settings, given: Values, stored: Values, bundle: Bundle, data: Dataset, packed: bool = True
) -> tuple[Settings, RunState]:
    """The rest of the settings that `over_saved` began, and where in the data the run is."""
    s = adopt_shape(s, given, bundle)
    if data.formats and not (s.field or s.question):  # the tuned model's, or the token files'
        s = replace(s, question=data.formats["question"], answer=data.formats["answer"])
    if len(data.val) < 2:
        s = replace(s, eval_iters=0)
    if s.objective == "dpo":  # its batches vary in length, and a graph has one shape
        s = replace(s, **unless_given({"cuda_graph": False}, given))
    is_recipe = s.eval_only or len(data.train) > SMALL_SET or given.keys() >= RECIPE
    is_recipe = is_recipe and s.objective == "sft"  # the only one that nanoGPT has defaults for
    is_fine_tune = s.init_from not in ("scratch", "resume") and not is_recipe
    if is_fine_tune:
        s = with_steps(s, given, bundle, data, is_loaded(s))
    length = Batches(data.train, s.block_size, 0, True, packed).sequences_per_epoch
    if stored:
        s, state = go_on(s, given, stored, data, length)
    else:
        state = RunState(epoch_length=length, loaded=is_loaded(s) and not s.eval_only)
        if s.epochs:  # it sets max_iters, unless a smaller one is given, and the schedule with it
            steps = min(last_step(s, state), given.get("max_iters", math.inf))
            schedule = {"lr_decay_iters": steps, "warmup_iters": min(s.warmup_iters, steps // 20)}
            s = replace(s, max_iters=steps, **unless_given(schedule, given))
        state.ends_with_epochs = s.epochs > 0 and s.max_iters == last_step(s, state)
    if is_fine_tune and not s.train_minutes:  # pace.py sets that schedule
        s = with_schedule(s, given)
    s.check()
    return s, state


def model_settings() -> list[str]:
    """The settings that go into some architecture's config, a fork's included."""
    in_configs = {f.name for config, *_ in ARCHS.values() for f in fields(config)}
    return [f.name for f in fields(Settings) if f.name in in_configs - {"block_size", "dropout"}]


def adopt_shape(s: Settings, given: Values, bundle: Bundle) -> Settings:
    """Make the settings say what the model is."""
    config = getattr(bundle.model, "config", None)
    shape = {name: getattr(config, name, getattr(Settings, name)) for name in model_settings()}
    if bundle.source == "scratch":  # its config was made from these settings
        shape = {name: value for name, value in shape.items() if not hasattr(config, name)}
    if bundle.arch in ARCHS:
        shape["arch"] = bundle.arch
    context = bundle.context or s.block_size
    if given.get("block_size", 0) <= context:
        shape["block_size"] = min(s.block_size, context)
    elif hasattr(config, "block_size"):
        raise UserError(
            f"block_size={s.block_size} is longer than the model's context of {context}. Lower it."
        )
    return replace(s, **shape)


def is_loaded(s: Settings) -> bool:
    """Whether these are weights that we loaded, and so are known to be trained."""
    return s.init_from not in ("scratch", "resume") and not s.init_from.startswith("your ")


def last_sequence(s: Settings, state: RunState) -> int:
    """The place in the data's stream at which `epochs` ends."""
    return max(state.position, math.ceil(s.epochs * state.epoch_length))


def last_step(s: Settings, state: RunState) -> int:
    left = last_sequence(s, state) - state.position
    return state.iter_num + math.ceil(left / (s.global_batch_size * s.main_share))


def end_of(s: Settings, state: RunState) -> float:
    """The last step of `epochs` is short, so that no token is seen once too often."""
    return last_sequence(s, state) if state.ends_with_epochs else math.inf


def epochs_of(s: Settings, state: RunState) -> float:
    """Over --dataset, by the end of the run."""
    left = max(0, s.max_iters - state.iter_num) * s.global_batch_size * float(s.main_share)
    return min(state.position + left, end_of(s, state)) / state.epoch_length


def go_on(
    s: Settings, given: Values, stored: Values, data: Dataset, length: int
) -> tuple[Settings, RunState]:
    """Where the checkpoint is in data of `length` sequences, and the steps that are left."""
    before = Settings(**saved(stored))
    state = RunState.of(older.place(stored, before, data), s)
    new_steps = (s.global_batch_size, s.block_size) != (before.global_batch_size, before.block_size)
    new_steps = new_steps or s.main_share != before.main_share
    if new_steps:
        state.step_seconds = 0.0
    new_length = length != state.epoch_length
    if (s.epochs or data.train.mask is not None) and state.epoch_length:
        state.position = math.ceil(state.position * length / state.epoch_length)  # the same share
    state.epoch_length = length

    was_tied = state.ends_with_epochs and before.lr_decay_iters == before.max_iters
    moved = state.ends_with_epochs and (new_steps or new_length)
    if s.epochs and ("epochs" in given or moved and "max_iters" not in given):
        s = replace(s, max_iters=min(last_step(s, state), given.get("max_iters", math.inf)))
        if was_tied and s.epochs == before.epochs and "lr_decay_iters" not in given:
            s = replace(s, lr_decay_iters=last_step(s, state))
    if moved or given.keys() & {"epochs", "max_iters"}:
        state.ends_with_epochs = s.epochs > 0 and s.max_iters == last_step(s, state)
    return s, state
