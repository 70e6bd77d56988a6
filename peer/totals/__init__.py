"""The total over sites: a sum of addends whose coordinates do not depend on the site.

There are two ways to make one. Both give every agent the same bits.

- `Ledger`: each site's newest record is gossiped, so there is always a total, and who is `missing`.
  `Flood` carries one for the algorithms that hear all their neighbours in every round.
- `Stages`: a site's next addend follows from the complete totals before it. The `Computation` sees
  sums alone, which are made along a tree. It is a `Ledger` to the rule that carries it.

An addend is a `DoubleDouble` vector that starts with a count. `CrossProducts` pools moments.
"""
