"""A seeded world without sockets, in which the real membership and agreement code meets faults.

Run `python -m tests.simulation --schedules 10000`, or `--seed N --trace` to replay one.

The decisions are the product's own: the table, the roster, formation, transactions, the catalog, `Rank`, `Counter`,
and the rules for retention and hand-over.
What does I/O around them is modelled, in `member`, `trainer` and `generator`, and must follow the real glue.
"""
