"""Gradients through thresholds, by boundary terms (smoothed perturbation analysis).

Where a parameter moves a jump, the derivative of the expected cost is the pathwise one, plus the probability that
crosses the jump times the cost's gap across it. To find that probability, the jump is solved for one continuous draw,
its *carrier*, with all other noise fixed. Draws stay as they are, so `value` and `sample` do not change.

- `indices` and `dependence` follow single elements through the graph's array operations.
- `formulas` writes an element as a scalar formula of others, which `algebra` inverts.
- `margins` says where an operation breaks, and `pieces` splits that into smooth parts. `surfaces` solves each for a
  carrier from `carriers`. `factors` tells it where that carrier has no effect.
- `selection` is the stage that decides which jumps are solved. The others taint their draws. It asks
  `second_order` whether second derivatives would be right, and `preference` whether the score function is better.
- `crossing` gives the probability that crosses a surface, and `watches` what each call must check.
- `integrated` and `coupled` are the two ways to find the gap, and give the terms of L, which `terms` collects.
  `windows` is a control variate for the second, and `tables` and `copies` serve it.
- `push_out` is the stage after `selection`. It rewrites the graph where a parameter still reaches a jump, by
  `whitening` and `increments` too.
- `fallback` plans what would still be refused then. `searched` finds jumps numerically, on a path from `paths`.
  `split` gives second derivatives at steps that are not integrated out.
"""
