"""The total over sites: a sum of addends whose coordinates do not depend on the site.

There are two ways to make one. Both spread by gossip, and give every agent the same bits.

- `Ledger`: each site's newest record stands, so there is always a total, with who is `missing`.
  `Flood` carries one for the algorithms that hear all their neighbours in every round.
- `Stages`: a site's next addend follows from the complete totals before it. The `Computation` sees
  sums alone. It is a `Ledger` to the rule that carries it.

An addend is a `DoubleDouble` vector that starts with a count. `CrossProducts` pools moments.
"""
