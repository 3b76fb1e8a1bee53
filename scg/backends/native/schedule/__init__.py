"""Turns simplified expressions into a schedule: a tree of statements over buffers.

`program` starts a `scheduler` for the outermost region, and that starts one for each loop's body. For each:

- `destinations` finds the values that can be computed straight into a result, carry or stack;
- `fusion` groups the operations into kernels, and orders the groups;
- `kernel_builder` then chooses each kernel's loop order;
- `buffers` meanwhile gives each stored value a view, and adds copies where another layout pays.

`printer` shows the result.
"""
