"""TRL's and verl's names for our settings, as in docs/how-to/migrate.md."""

# Ours: TRL's names, and verl's without a leading `actor_rollout_ref`.
NAMES = {
    "rollout.prompts": ("generation_batch_size", "data.train_batch_size"),
    "rollout.group_size": ("num_generations", "rollout.n"),
    "rollout.max_tokens": ("max_completion_length", "data.max_response_length"),
    "rollout.temperature": ("temperature", "rollout.temperature"),
    "rollout.top_p": ("top_p", "rollout.top_p"),
    "rollout.top_k": ("top_k", "rollout.top_k"),
    "model.template_args": ("chat_template_kwargs", "data.apply_chat_template_kwargs"),
    "optim.lr": ("learning_rate", "actor.optim.lr"),
    "optim.updates_per_batch": (
        "steps_per_generation gradient_accumulation_steps",
        "ppo_mini_batch_size",
    ),
    "optim.epochs": ("num_iterations", "actor.ppo_epochs"),
    "learner.micro_batch_tokens": (
        "per_device_train_batch_size",
        "actor.ppo_max_token_len_per_gpu",
    ),
    "objective.terms.kl.weight": ("beta", "actor.kl_loss_coef"),
    "objective.surrogate.low": ("epsilon", "actor.clip_ratio_low"),
    "objective.surrogate.high": ("epsilon_high", "clip_ratio_high"),
    "objective.advantage": ("scale_rewards", "algorithm.adv_estimator"),
    "objective.aggregate": ("loss_type", "actor.loss_agg_mode"),
    "objective.ratio": ("importance_sampling_level", "actor.policy_loss.loss_mode"),
    "objective.select.finished": ("mask_truncated_completions", ""),
    "objective.terms.entropy_bonus.weight": ("entropy_coef", "actor.entropy_coeff"),
    "reward.LABEL.weight": ("reward_weights", ""),
    "model.adapter": ("peft_config", ""),
    "model.adapter.rank": ("", "model.lora_rank"),
    "cluster.engine": ("use_vllm", "rollout.name"),
    "cluster.gpus": ("", "trainer.n_gpus_per_node trainer.nnodes"),
    "steps": ("max_steps", "trainer.total_training_steps"),
    "checkpoint.every": ("save_steps", "save_freq"),
    "eval.every": ("eval_steps", "test_freq"),
    "on_step": ("callbacks", ""),
    "reward": ("reward_funcs", ""),
    "data": ("train_dataset", "data.train_files"),
    "eval.data": ("eval_dataset", "data.val_files"),
    "out": ("output_dir", "trainer.default_local_dir"),
}


def peer_hint(key: str) -> str | None:
    """A sentence that gives our name, if the key is a peer's or ends in one."""
    found = [
        (len(name), f"{peer}'s `{name}` corresponds to `{ours}` here.")
        for ours, theirs in NAMES.items()
        for peer, names in zip(("TRL", "verl"), theirs, strict=True)
        for name in names.split()
        if f".{key}".endswith(f".{name}")
    ]
    return max(found)[1] if found else None
