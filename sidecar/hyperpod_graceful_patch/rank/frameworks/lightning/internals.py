"""The names in Lightning that we lean on, and that are not part of its documented interface.

These are hooked only where they exist: _save_topk_checkpoint, and _ChildProcessObserver with _terminate_all.
"""

from ..internals import Internals, Names

_NAMES = {
    "trainer.trainer:Trainer": """_run _run_stage self._checkpoint_connector self._logger_connector
        self._signal_connector""",
    "trainer.connectors.signal_connector:_SignalConnector": "_slurm_sigusr_handler_fn",
    "trainer.connectors.checkpoint_connector:_CheckpointConnector": """_restore_modules_and_callbacks
        restore_training_state restore_optimizers restore_optimizers_and_schedulers resume_start
        restore_precision_plugin_state dump_checkpoint self._loaded_checkpoint self._ckpt_path""",
    "trainer.connectors.logger_connector:_LoggerConnector": """on_batch_start self._callback_metrics
        self._logged_metrics self._progress_bar_metrics self._first_loop_iter self._current_fx""",
    "trainer.connectors.logger_connector.result": "_Metadata _Sync._should",
    "trainer.connectors.logger_connector.result:_ResultMetric": """self.value self.cumulated_batch_size
        self.has_reset self._forward_cache self.is_tensor self.meta""",
    "loops.fit_loop:_FitLoop": """run reset skip setup_data on_run_start on_advance_start on_advance_end
        on_run_end restarting _can_stop_early _should_reload_train_dl _load_combined_loader_states
        self._restarting self._combined_loader self._combined_loader_states_to_load self._data_fetcher
        self._last_train_dl_reload_epoch self.epoch_progress self.epoch_loop""",
    "loops.training_epoch_loop:_TrainingEpochLoop": """on_run_start on_advance_end done self._results
        self.batch_progress self.val_loop _should_check_val_fx""",
    "loops.evaluation_loop:_EvaluationLoop": """run _evaluation_step _on_evaluation_model_train
        self._combined_loader self._seen_batches_per_dataloader self.batch_progress""",
    "loops.fetchers:_PrefetchDataFetcher": "combined_loader self.batches",
    "utilities.combined_loader:CombinedLoader": "self._flattened self._iterator",
    "utilities.combined_loader:_MaxSizeCycle": "self._consumed",
    "strategies.strategy:Strategy": "self._checkpoint_io",
    "plugins.precision:Precision": "_after_closure _clip_gradients",
    "core.module:LightningModule": "self._strict_loading self._current_fx_name",
    "callbacks:LearningRateFinder": "self._early_exit",
    "callbacks:BatchSizeFinder": "self._early_exit",
    "loggers:CSVLogger": "self._experiment self._version",
    "loggers:TensorBoardLogger": "self._experiment self._version",
    "loggers:MLFlowLogger": "self._run_id self._mlflow_client",
    "loggers.csv_logs:ExperimentWriter": """_check_log_dir_exists self.metrics self.metrics_keys
        self.metrics_file_path""",
}
_SINCE_2_5 = {
    "loops.fit_loop:_FitLoop": """reset_restart_stage self._loaded_from_state_dict
        self._resuming_from_checkpoint""",
    "loops.training_epoch_loop:_TrainingEpochLoop": "reset_restart_stage restarted_on_train_batch_end",
}


def of(package: str) -> Internals:
    """`package` is "lightning.pytorch" or "pytorch_lightning"."""

    def within(names: Names) -> Names:
        return {f"{package}.{path}": words for path, words in names.items()}

    top = package.partition(".")[0]
    return Internals(top, within(_NAMES), {(2, 5, 5): within(_SINCE_2_5)}, oldest=(2, 2), newest_major=2)
