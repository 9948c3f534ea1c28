# Sourced at the start of each task of our srun, with launch.sh in $0 and the command in "$@".
eval "$SLURM_HYPERPOD_GRACEFUL"
unset SLURM_HYPERPOD_GRACEFUL
export HYPERPOD_GRACEFUL_PARENT=always HYPERPOD_GRACEFUL_SLURM_STEP="$SLURM_STEP_ID"
export HYPERPOD_GRACEFUL_POD="$SLURMD_NODENAME"
if [ "$SLURM_STEP_NUM_TASKS" != 1 ]; then
  export HYPERPOD_GRACEFUL_TASK="$SLURM_PROCID" HYPERPOD_GRACEFUL_POD="task $SLURM_PROCID of $SLURMD_NODENAME"
fi

if ! "${HYPERPOD_GRACEFUL_PYTHON:-false}" -I -S -c '' 2>/dev/null; then
  # A container, or a node that lacks our Python. If the first on PATH is too old, a later one starts the
  # parent, and the scripts in between need a folder.
  unset HYPERPOD_GRACEFUL_PYTHON
  if ! "$(command -v python3 || command -v python)" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 10))' \
    2>/dev/null; then
    HYPERPOD_GRACEFUL_STATE=$(mktemp -d) && export HYPERPOD_GRACEFUL_STATE
  fi
fi
. "$0"
