"""From settings to sites, rules and learners, for the simulator and the runtime alike."""
