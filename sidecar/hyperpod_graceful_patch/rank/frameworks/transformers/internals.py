"""The names in Transformers that we lean on, and that are not part of its documented interface.

Trainer._tr_loss is read only where it exists.
"""

from ..internals import Internals

STEP_END = "_maybe_log_save_evaluate"  # follows each optimizer step and each epoch
LOAD_MODEL, LOAD_OPTIMIZER = "_load_from_checkpoint", "_load_optimizer_and_scheduler"

TRANSFORMERS = Internals(
    "transformers",
    {
        "transformers.trainer:Trainer": f"""{STEP_END} _inner_training_loop get_batch_samples _evaluate
            _save_checkpoint _save store_flos {LOAD_MODEL} {LOAD_OPTIMIZER} _load_callback_state
            _save_rng_state _load_rng_state _issue_warnings_after_load
            self._globalstep_last_logged self._total_loss_scalar
            self.is_deepspeed_enabled self.is_fsdp_enabled self.callback_handler self.control""",
        "transformers.trainer": """torch logger PreTrainedModel TrainerCallback TrainingArguments
            TRAINER_STATE_NAME _is_peft_model skip_first_batches deepspeed_load_checkpoint load_fsdp_optimizer
            rotate_checkpoints|Trainer._rotate_checkpoints""",
        "transformers": "trainer_utils.sort_checkpoints|trainer.Trainer._sorted_checkpoints",
        "transformers.trainer_utils": "get_last_checkpoint",
        "transformers.trainer_callback:CallbackHandler": """on_train_begin on_epoch_begin on_epoch_end
            on_pre_optimizer_step on_prediction_step on_save""",
        "transformers.configuration_utils:PretrainedConfig": "self._name_or_path",
    },
    since={
        (4, 56): {
            "transformers.trainer:Trainer": "set_initial_training_values",
            "transformers.trainer_callback:TrainerState": "best_global_step",
        },
        (5, 27): {"transformers.trainer:Trainer": "self._initial_global_step"},
    },
    oldest=(4, 46),
    newest_major=5,
)
