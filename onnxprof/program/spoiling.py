"""Spoils a session's outputs. This file follows `swap.py` into a program, for one run of it."""

from typing import Any


def spoiled(value: Any) -> Any:
    """Each value moves to another place, so it is still one that the program could be given."""
    import numpy as np

    if isinstance(value, list):
        return list(map(spoiled, value))
    if isinstance(value, dict):
        scores = spoiled(np.array(list(value.values()))).tolist()
        return {key: scores[index] for index, key in enumerate(value)}
    if hasattr(value, "update_inplace") and value.is_tensor():
        value.update_inplace(spoiled(value.numpy()))
    if not isinstance(value, np.ndarray) or not value.size:
        return value
    # A generator of its own leaves the program's random numbers alone.
    order, flat = np.random.default_rng().permutation(value.size), value.ravel()
    moved = flat.copy()
    moved[order] = flat[np.roll(order, 1)]
    if value.dtype.kind in "biuf" and (flat == flat[0]).all():
        moved = 1 - flat if value.dtype.kind == "f" else (flat == 0)
    elif value.dtype.kind == "f":
        # A sum or a maximum would not notice the move.
        moved = 0.5 * moved + 0.01
    return moved.astype(value.dtype).reshape(value.shape)


def spoiling(open_winner: Any) -> Any:
    def open_spoiled(create: Any, session: Any, *more: Any) -> None:
        open_winner(create, session, *more)
        kind = type(session)

        def returning(method: Any) -> Any:
            return lambda *args, **kwargs: spoiled(method(session, *args, **kwargs))

        def bound(iobinding: Any, run_options: Any = None) -> None:
            kind.run_with_iobinding(session, iobinding, run_options)
            spoiled(iobinding.get_outputs())

        def later(output_names: Any, input_feed: Any, callback: Any, *args: Any, **kw: Any) -> Any:
            def done(outputs: Any, *rest: Any) -> Any:
                return callback(spoiled(outputs), *rest)

            return kind.run_async(session, output_names, input_feed, done, *args, **kw)

        session.run, session.run_with_ort_values = map(
            returning, (kind.run, kind.run_with_ort_values)
        )
        session.run_with_iobinding, session.run_async = bound, later

    return open_spoiled
