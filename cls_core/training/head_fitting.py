"""The parts of a training that fit the head instead of stepping: the probe before it, and a final head after it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from cls_core.data.splitting import sample_rows
from cls_core.runtime.device import Runtime
from cls_core.tasks.interface import Setup, Unlabelled, to_device
from cls_core.training.frozen import MAX_ENTRY_BYTES, Cache, WatchedExamples
from cls_core.training.inference import infer
from cls_core.training.kernel_ridge import LEAVE_OUT_ROWS, TUNED_RIDGE, LeftOut, fit_kernel_head, leave_out
from cls_core.training.loss import Loss
from cls_core.training.probe import fit_linear_head, probe_sample_size
from cls_core.training.self_training import self_trained_head

# Trials that differ only in their rates start from the same head.
_probes: LRUCache[object, dict[str, Tensor]] = LRUCache(16)


class HeadFitter:
    """Fits the head of `setup.network` to some of the setup's rows."""

    def __init__(
        self,
        setup: Setup,
        rows: np.ndarray,
        loss: Loss,
        runtime: Runtime,
        cache: Cache | None,
        on_batch: Callable[[], None] | None,
    ) -> None:
        """A `cache` says that the encoder never changes, so that its features are computed once."""
        self.setup, self.network, self.loss, self.runtime, self.cache = setup, setup.network, loss, runtime, cache
        self._on_batch = on_batch
        self.use(rows)

    def use(self, rows: np.ndarray) -> None:
        """Fit to these rows from now on."""
        self.rows, self.train = rows, self.setup.rows.take(rows)

    def _computed(self, rows: np.ndarray | None) -> Tensor:
        return torch.from_numpy(infer(self.network, self.setup.examples, self.runtime, rows, self.network.features))

    @cached_property
    def kept_features(self) -> Tensor | None:
        """Of all the setup's rows."""
        if self.cache is None or 4 * len(self.setup.rows) * len(self.network.head.centre) > MAX_ENTRY_BYTES:
            return None
        return self.cache.get(self.setup.features_key, lambda: {"features": self._computed(None)})["features"]

    def _features(self, indices: np.ndarray) -> Tensor:
        rows = self.rows[indices]
        return self._computed(rows) if self.kept_features is None else self.kept_features[rows]

    def _fit_linear(self, indices: np.ndarray) -> dict[str, Tensor]:
        labelled = to_device(self.loss.labelled(self.train, indices := np.sort(indices)), self.runtime.device)
        return fit_linear_head(self._features(indices).to(self.runtime.device), labelled, self.loss)

    def probe(self, shuffled: np.ndarray) -> None:
        """A quick linear fit, to the first of the `shuffled` rows."""
        problem, features_key = self.loss.problem, self.setup.features_key
        indices = np.flatnonzero(np.isin(self.rows, shuffled[: probe_sample_size(problem.outputs)]))
        weights = () if self.loss.class_weights is None else tuple(self.loss.class_weights.tolist())
        key = (features_key, self.train.take(indices).fingerprint, str(problem), weights, self.runtime)
        if features_key is None or self.runtime.group.size > 1 or key not in _probes:
            _probes[key] = self._fit_linear(indices)
        self.network.head.load_state_dict(_probes[key])

    def linear(self) -> None:
        most = MAX_ENTRY_BYTES // (4 * len(self.network.head.centre))
        self.network.head.load_state_dict(self._fit_linear(np.random.default_rng(0).permutation(len(self.rows))[:most]))

    def _pool_features(self, pool: Unlabelled) -> Tensor:
        def computed() -> dict[str, Tensor]:
            examples = WatchedExamples(self.network.encode(pool.inputs), self._on_batch or (lambda: None))
            return {
                "features": torch.from_numpy(infer(self.network, examples, self.runtime, None, self.network.features))
            }

        key = self.setup.features_key and f"{self.setup.features_key}-{pool.inputs.fingerprint}"
        features = (self.cache or Cache()).get(key, computed)["features"]
        return features if pool.rows is None else features[pool.rows]

    def _sample(self) -> tuple[np.ndarray, int]:
        """Indices of few enough rows for leave-one-out, and how many of them come before the added rows."""
        real = len(self.rows) - len(self.setup.added_rows)
        sample = sample_rows(self.train.take(np.arange(real)), self.loss.problem, LEAVE_OUT_ROWS)
        return np.concatenate([sample, np.arange(real, len(self.rows))[:LEAVE_OUT_ROWS]]), len(sample)

    def kernel(self) -> LeftOut | None:
        """Replace the head. On a frozen encoder and without a pool, leave-one-out predictions come with it."""
        layout, left_out, pool = self.network.layout, None, self.setup.unlabelled
        if self.cache is not None:
            indices, real = self._sample()
            left_out = leave_out(self._features(indices), layout, self.train.take(indices), real, self.loss)
            left_out = replace(left_out, rows=self.rows[indices[left_out.rows]])
        ridge = left_out.ridge if left_out else TUNED_RIDGE
        if pool:
            features = self._features(np.arange(len(self.rows))), self._pool_features(pool)
            head = self_trained_head(*features, layout, self.train, self.loss, ridge, pool.weight)
        else:
            head = fit_kernel_head(self._features, layout, self.train, self.loss, ridge)
        self.network.head = head.to(self.runtime.device)
        return None if pool else left_out
