# Each bash of a job from our sbatch reads this first, so that the script finds our srun whatever it does
# to PATH. Unlike a function named srun, this leaves `$!` the pid of srun itself.
_hg_srun=${BASH_SOURCE[0]%/*}/first/srun
EXECIGNORE="*/bin/srun${EXECIGNORE:+:$EXECIGNORE}"
command_not_found_handle() {
  [ "$1" != srun ] || exec "$_hg_srun" "${@:2}"
  echo "${BASH_SOURCE[1]:-$0}: line ${BASH_LINENO[0]}: $1: command not found" >&2
  return 127
}
# AWS's scripts call /opt/slurm/bin/srun by its path.
if [[ ${HYPERPOD_GRACEFUL_REAL_SRUN-} =~ ^/[A-Za-z0-9_./-]+$ && ! -o posix ]]; then
  eval "$HYPERPOD_GRACEFUL_REAL_SRUN"'() { "$_hg_srun" "$@"; }'
fi
# It follows SIGTERM, so that the script ends after its own trap. A trap would keep `bash -c` from its exec.
[ -n "${BASH_EXECUTION_STRING+set}" ] || trap '[ -z "$(trap -p TERM)" ] || exit 143' 60
[ ! -r "${HYPERPOD_GRACEFUL_BASH_ENV-}" ] || . "$HYPERPOD_GRACEFUL_BASH_ENV"
