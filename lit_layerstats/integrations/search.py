"""Follows a script's optimizers from their making on, and gives the models that they train their watchers."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lit_layerstats._failures import Guard, WarnOnce
from lit_layerstats.capture.compiled import find_entries
from lit_layerstats.capture.modules import entrances
from lit_layerstats.capture.optimizing import Caller, caller_of_step, has_parameters
from lit_layerstats.capture.patches import TAPS, AnyModuleTap, Attachments, Patch
from lit_layerstats.engine.auto_step import PATIENCE, is_training_call
from lit_layerstats.engine.engine import Engine
from lit_layerstats.engine.hooks import OptimizerHooks
from lit_layerstats.engine.optimizers import ids_of_parameters
from lit_layerstats.engine.settings import Settings
from lit_layerstats.integrations.loop import TorchAdapter, Watcher, watched_by_user
from lit_layerstats.integrations.networks import Networks, as_one_model, find_networks, is_spread, parameter_ids
from lit_layerstats.layout import take_inventory
from lit_layerstats.sandbox.sandbox import Sandbox

# A script that trains a new model in every step, as in meta-learning, must not get a history for each.
MOST_HISTORIES = 100
# Each look for the module of a bare parameter goes through all of Python's objects.
_MOST_FAILED_LOOKS = 10
_WORK = "looking for the model"
_ONE_RANKS_OWN = (
    "a {} isn't watched: no wrapper spreads it over the ranks, and it trains beside a model that they share, which "
    "stays watched. If every rank trains it, call watch() for it in the script"
)


class _FoundAdapter(TorchAdapter):
    name = "lit-layerstats run"

    @property
    def words(self) -> Mapping[str, str]:
        return {
            "replay": "Look at the loss's code and that step's targets. To have the loss replayed too, attach watch() "
            "in the script and compute it as loss = watcher.call(function, *arguments)."
        }


class FoundWatcher(Watcher):
    """Watches networks that train together. It tells the search of each step's end, since no loop asks it anything."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        settings: Settings,
        on_step: Callable[["FoundWatcher"], None],
        *,
        has_other_optimizers: bool,
    ) -> None:
        # An adapter that is given no optimizers finds them as they step, and doesn't take them for all there are.
        self._adapter: TorchAdapter | None = _FoundAdapter(model, () if has_other_optimizers else optimizers, None, ())
        self.is_spread = self._adapter.is_distributed and is_spread(model)
        self._on_step = on_step
        self._modules = {id(module) for module in model.modules()}
        self._scaler: Any = None
        self.settings = settings
        self.steps_seen = 0
        self.is_lasting = False
        """Whether it has gone on training after another model began, and so stays open beside later ones."""
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet(optimizers)
        super().__init__(self._adapter, settings, auto_step=True)
        self._preparation = _preparation_of(model)

    @property
    def has_begun(self) -> bool:
        has_seen_backward = self._auto_step is not None and self._auto_step.has_seen_backward
        return self.is_lasting or self.steps_seen > 0 or has_seen_backward

    def has_been_changed(self) -> bool:
        """Whether the model has been moved, cast, sharded or compiled in place since this began."""
        return self._adapter is not None and self._preparation != _preparation_of(self._adapter.model())

    def has_module(self, module: nn.Module) -> bool:
        return id(module) in self._modules

    def has_any(self, ids: Iterable[int]) -> bool:
        return self._engine is not None and not self._engine.view.rows.keys().isdisjoint(ids)

    def use_scaler(self, scaler: Any, *, is_alone: bool) -> None:
        """Some scripts make a new scaler in each epoch. Beside other watchers, a late one may be another model's."""
        if scaler is self._scaler or self._engine is None or self._auto_step is None or self._auto_step.has_gradients:
            return
        if not self.steps_seen or (is_alone and self._scaler is not None):
            self._scaler = scaler
            self._engine.use_scaler(scaler)

    def after_closure(self, optimizer: Any) -> None:
        if self._engine is not None and not self.steps_seen:
            self._engine.after_closure(optimizer)

    def take_idle_networks(self) -> tuple[list[nn.Module], list[Any]]:
        """Give up the networks that haven't trained so far, with their optimizers. They may train later, alone."""
        if self._adapter is None or self._auto_step is None:
            return [], []
        model = self._adapter.model()
        optimizers = list(self._adapter.optimizers())
        busy = list(filter(self._auto_step.has_stepped, optimizers))
        trained = set().union(*map(ids_of_parameters, busy))
        if not (isinstance(model, Networks) and trained):
            return [], []
        names = [name for name, each in model.items() if trained.isdisjoint(parameter_ids(each)) and _is_idle(each)]
        networks = [model.pop(name) for name in names]
        ids = set().union(*map(parameter_ids, networks))
        idle = [each for each in optimizers if each not in busy and not ids.isdisjoint(ids_of_parameters(each))]
        self._adapter.drop_optimizers(idle)
        self.optimizers.difference_update(idle)
        self._modules = {id(module) for module in model.modules()}
        return networks, idle

    def abandon(self) -> None:
        """In a forked child, where the history is the parent's."""
        self._closer.detach()
        if self._auto_step is not None:
            self._auto_step.close()

    def end(self, error: BaseException | None = None) -> None:
        self._adapter = None
        self.__exit__(None, error, None)

    def _start_step(self, engine: Engine) -> None:
        self.steps_seen += 1
        try:
            if self._closer.alive:
                self._on_step(self)
        finally:
            super()._start_step(engine)


def _is_idle(network: nn.Module) -> bool:
    return all(parameter.grad is None for parameter in network.parameters())


class _ClosureHooks(OptimizerHooks):
    """A watcher that begins inside a closure has missed the hook before that step."""

    def __init__(self, attachments: Attachments, after_closure: Callable[[Any], None]) -> None:
        super().__init__(attachments)
        self._after_closure = after_closure
        attachments.hook_steps(None, self._before_step)

    def _announce(self, optimizer: Any) -> None:
        pass

    def _run_closure(self, optimizer: Any, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self._after_closure(optimizer)
        return loss


class Search:
    """Owns the watchers, and the optimizers that wait for one.

    While an optimizer waits, every outermost call of a module is looked at. The first that could train it gets a
    watcher for the networks of all that wait. Until a backward pass has run, a call via a new wrapper replaces it.
    """

    def __init__(self, options: Mapping[str, Any], guard: Guard, stop: type[BaseException]) -> None:
        self.watchers: list[FoundWatcher] = []
        self._settings = Settings.of(dict(options))
        self._guard = guard
        self._stop = stop
        self._warn_once = WarnOnce()
        self._open: list[FoundWatcher] = []
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._waiting: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._settled: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those whose steps are no news: they are watched, or there is nothing to watch."""
        self._earlier: weakref.WeakKeyDictionary[Any, FoundWatcher] = weakref.WeakKeyDictionary()
        """By optimizer, the watcher that was closed to let go of its model."""
        self._called: list[nn.Module] = []
        """The outermost modules that have been called before the newest watcher's first backward pass."""
        self._steps_in_vain = 0
        self._failed_looks = 0
        self._is_paused = False
        self._is_closed = False
        self._is_in_call = False
        self._taps = Attachments()
        self._is_tapping_all = False
        self._standing = Attachments()
        self._standing.hook_after_steps(self._after_step)
        self._standing.add(Patch(torch.amp.GradScaler, "scale", self._around_scaling))

    def note_new(self, optimizer: Any) -> None:
        if not (optimizer in self._seen or Sandbox.is_open()):
            self._seen.add(optimizer)
            self._wait_with(optimizer)

    def pause(self) -> None:
        self._is_paused = True
        self._untap()
        self.let_go_of_all()

    def let_go_of_all(self) -> None:
        for watcher in list(self._open):
            self._let_go(watcher)

    def resume(self) -> None:
        self._is_paused = False
        if self._waiting:
            self._tap_all()

    def forget_watchers(self) -> None:
        for watcher in self._open:
            watcher.abandon()
        self.watchers = []
        self._open = []
        self._called = []
        self._earlier.clear()
        self._settled.clear()

    def close(self, error: BaseException | None) -> None:
        self._is_closed = True
        self._untap()
        self._standing.close()
        for watcher in list(self._open):
            with self._guard("finishing a history"):
                self._end(watcher, error)

    # Looking at calls.

    def _wait_with(self, optimizer: Any) -> None:
        self._waiting[optimizer] = None
        self._steps_in_vain = 0
        self._tap_all()

    def _tap_all(self) -> None:
        if self._is_tapping_all or self._is_closed or self._is_paused or not TAPS.works():
            return
        self._taps.close()
        self._is_tapping_all = True
        self._taps.follow_this_thread()
        self._taps.on_compiled_code = self._on_compiled_code
        self._taps.add(AnyModuleTap(self._around_call, self._wants_call))
        _ClosureHooks(self._taps, self._after_closure)

    def _untap(self) -> None:
        self._taps.close()
        self._is_tapping_all = False
        self._called = []

    def _wants_call(self) -> bool:
        return not self._is_in_call and self._taps.is_training_thread() and is_training_call()

    def _around_call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        try:
            self._is_in_call = True
            with self._guard(_WORK) as attempt:
                self._before_call(module)
            if attempt.failed:
                self._give_up()
            return nn.Module.__call__(module, *args, **kwargs)  # Through the taps of a watcher that has just begun.
        finally:
            self._is_in_call = False

    def _around_idle_network(self, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        if self._wants_call():
            self._tap_all()
            return nn.Module.__call__(module, *args, **kwargs)
        return call(*args, **kwargs)

    def _on_compiled_code(self, is_entering: bool) -> None:
        """A compiled function hides the calls of its model."""
        if is_entering and self._waiting and self._wants_call():
            with self._guard(_WORK) as attempt:
                self._settle_watched()
                self._attach()
            if attempt.failed:
                self._give_up()

    def _before_call(self, module: nn.Module) -> None:
        tentative = self._tentative()
        if not (self._waiting or tentative):
            self._untap()
            return
        if next(module.parameters(), None) is None:  # A loader's worker may call its transforms for the whole run.
            return
        ids = parameter_ids(module)
        trained = [each for each in self._waiting if not ids.isdisjoint(ids_of_parameters(each))]
        owner = next((each for each in self._open if each.has_module(module)), None)
        if owner is not None and owner is not tentative:  # It finds a new optimizer of its model by itself.
            self._settle(trained, owner)
            return
        if tentative is not None and not trained:
            is_changed = owner is None or tentative.has_been_changed()
            is_trained = any(not ids.isdisjoint(ids_of_parameters(each)) for each in tentative.optimizers)
            if not (is_changed and is_trained):
                return
        elif not trained or self._is_one_ranks_own([module]):  # It may yet be wrapped.
            return
        self._called.insert(0, module)
        self._attach()

    def _tentative(self) -> FoundWatcher | None:
        return next((each for each in self._open if not each.has_begun), None)

    def _is_one_ranks_own(self, networks: Sequence[nn.Module]) -> bool:
        """Such as a probe that rank 0 fits between epochs. Watching it would put that rank's watchers out of step."""
        return any(each.is_spread and each.has_begun for each in self._open) and not any(map(is_spread, networks))

    # Attaching and letting go.

    def _settle(self, optimizers: Iterable[Any], watcher: FoundWatcher | None = None) -> None:
        for optimizer in list(optimizers):
            self._waiting.pop(optimizer, None)
            self._settled.add(optimizer)
            if watcher is not None:
                watcher.optimizers.add(optimizer)

    def _settle_watched(self) -> None:
        for watcher in self._open:
            if watcher.has_begun:
                self._settle([each for each in self._waiting if watcher.has_any(ids_of_parameters(each))], watcher)

    def _give_up(self) -> None:
        self._settle(self._waiting)
        self._untap()

    def _attach(self) -> FoundWatcher | None:
        if (tentative := self._tentative()) is not None:
            self._let_go(tentative)
        users = watched_by_user()
        optimizers = [each for each in _outermost(list(self._waiting)) if users.isdisjoint(ids_of_parameters(each))]
        self._settle(self._waiting)
        if not optimizers or (not self._called and self._failed_looks >= _MOST_FAILED_LOOKS):
            return None
        earlier = next((self._earlier[each] for each in optimizers if each in self._earlier), None)
        if earlier is None and len(self.watchers) >= MOST_HISTORIES:
            self._warn_once("many", f"the script has trained {MOST_HISTORIES} models, and later ones aren't watched")
            return None
        networks = find_networks(set().union(*map(ids_of_parameters, optimizers)), self._called)
        if not networks:
            self._failed_looks += 1
            return None
        if self._is_one_ranks_own(networks):
            self._warn_once("own", _ONE_RANKS_OWN.format(type(networks[0]).__name__))
            return None
        ids = set().union(*map(parameter_ids, networks))
        optimizers = [each for each in optimizers if not ids.isdisjoint(ids_of_parameters(each))]
        # A module that fits only a temperature, say, may hold the model that another optimizer has been training.
        unfrozen = {id(each) for network in networks for each in network.parameters() if each.requires_grad}
        left_out = unfrozen.difference(*map(ids_of_parameters, optimizers))
        has_other_optimizers = any(each.has_any(left_out) for each in self._open)
        for other in list(self._open):
            if other.has_any(ids) or (earlier is None and not other.is_lasting):
                self._let_go(other)
        return self._watch(networks, optimizers, earlier, has_other_optimizers=has_other_optimizers)

    def _watch(
        self,
        networks: list[nn.Module],
        optimizers: list[Any],
        earlier: FoundWatcher | None,
        *,
        has_other_optimizers: bool,
    ) -> FoundWatcher:
        settings = self._settings
        if earlier is not None:
            settings = earlier.settings
        elif settings.dirpath is not None and self.watchers:
            settings = replace(settings, dirpath=f"{settings.dirpath.rstrip('/')}/run-{len(self.watchers) + 1}")
        model = as_one_model(networks)
        watcher = FoundWatcher(
            model, optimizers, settings, self._between_steps, has_other_optimizers=has_other_optimizers
        )
        self._open.append(watcher)
        if earlier is None:
            self.watchers.append(watcher)
        else:
            watcher.is_lasting = True
            self.watchers[self.watchers.index(earlier)] = watcher
            self._earlier = weakref.WeakKeyDictionary({k: v for k, v in self._earlier.items() if v is not earlier})
            state = earlier.state_dict()
            watcher.load_state_dict(state | {"step": state["step"] + 1})  # Its optimizer has just stepped unwatched.
        return watcher

    def _let_go(self, watcher: FoundWatcher) -> None:
        """So that the script can free the model. If it trains that again, the history goes on."""
        has_begun = watcher.has_begun
        self._end(watcher)
        for optimizer in watcher.optimizers:
            self._settled.discard(optimizer)
            if has_begun:
                self._earlier[optimizer] = watcher
            else:
                self._waiting[optimizer] = None

    def _end(self, watcher: FoundWatcher, error: BaseException | None = None) -> None:
        self._open.remove(watcher)
        has_begun = watcher.has_begun
        watcher.end(error)
        if not (has_begun or watcher.findings):
            self.watchers.remove(watcher)

    # Steps.

    def _around_scaling(self, scale: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled() and not Sandbox.is_open():
            with self._guard(_WORK):
                for watcher in self._open:
                    watcher.use_scaler(scaler, is_alone=len(self._open) == 1)
        return scale(scaler, *args, **kwargs)

    def _after_closure(self, optimizer: Any) -> None:
        for watcher in self._open:
            if optimizer in watcher.optimizers:
                watcher.after_closure(optimizer)

    def _after_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if not self._is_tapping_all and optimizer in self._settled:
            return
        with self._guard(_WORK) as attempt:
            if Sandbox.is_open() or caller_of_step(own_frames=1) is Caller.OPTIMIZER:
                return
            if self._is_paused:
                self._waiting.pop(optimizer, None)
            elif optimizer not in self._settled:
                self._after_unwatched_step(optimizer)
            else:
                self._steps_in_vain += 1
                is_needed = self._waiting or self._tentative()
                if not is_needed or self._steps_in_vain > PATIENCE:
                    self._waiting.clear()
                    self._untap()
        if attempt.failed:
            self._settle([optimizer])
            self._give_up()

    def _after_unwatched_step(self, optimizer: Any) -> None:
        """Its model was let go of, or its forward pass went unseen."""
        self._standing.follow_this_thread()
        owner = next((each for each in self._open if each.has_any(ids_of_parameters(optimizer))), None)
        if owner is not None or not has_parameters(optimizer):
            self._settle([optimizer], owner)
        elif optimizer in self._earlier:
            for each in self._earlier[optimizer].optimizers:
                self._wait_with(each)
        elif optimizer in self._waiting and self._is_tapping_all:  # No module was called for it.
            others = [each for each in self._waiting if each is not optimizer]
            self._waiting = weakref.WeakKeyDictionary({optimizer: None})
            if self._tentative() is None and (watcher := self._attach()) is not None:
                watcher.load_state_dict(watcher.state_dict() | {"step": 1})
            self._settle([optimizer])
            self._waiting.update(dict.fromkeys(others))
        else:
            self._wait_with(optimizer)

    def _between_steps(self, watcher: FoundWatcher) -> None:
        if watcher.should_stop:
            self.close(None)
            raise self._stop
        with self._guard(_WORK):
            if watcher.has_any(watched_by_user()):
                self._end(watcher)
            elif watcher.steps_seen == PATIENCE:
                self._wait_for_idle_networks(*watcher.take_idle_networks())

    def _wait_for_idle_networks(self, networks: list[nn.Module], optimizers: list[Any]) -> None:
        for optimizer in optimizers:
            self._settled.discard(optimizer)
            self._waiting[optimizer] = None
        if TAPS.works() and not self._is_tapping_all:
            for network in networks:
                for module in entrances(network):
                    self._taps.tap(module, self._around_idle_network)


def _outermost(optimizers: list[Any]) -> list[Any]:
    """Without those that work inside another, as in SAM or ZeroRedundancyOptimizer."""
    inner = {id(value) for optimizer in optimizers for value in vars(optimizer).values()}
    return [optimizer for optimizer in optimizers if id(optimizer) not in inner]


def _preparation_of(model: nn.Module) -> object:
    parameters = take_inventory(model).parameters.values()
    return [(id(each), each.device, each.dtype) for each in parameters], len(list(find_entries(model.modules())))
