"""The rules for selecting and combining, and the one learner that runs them."""
