"""The records that sites publish, and the ledger in which an agent keeps the newest of each."""
