"""Where the learner and the sampler run: in this process, or on Ray."""
