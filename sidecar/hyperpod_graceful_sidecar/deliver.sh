#!/bin/sh
# The sidecar's postStart hook: puts the patch on the pod's volume, $1, before the trainer starts.
# It never fails, since that would keep the trainer from starting. The launcher says if the patch is missing.
cd "$1" || exit 0
[ -d state ] || mkdir -m 777 state
# Whole or not at all, and untouched when the sidecar restarts under a running trainer.
[ -d patch ] || { rm -rf patch.new && cp -R /opt/hyperpod-graceful/patch patch.new && mv patch.new patch; }
exit 0
