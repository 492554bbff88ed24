#!/bin/sh
# Usage: check_ptxas.sh <compiler command with -Xptxas=-v and -o OBJECT>
#
# Fails if a kernel spills registers or ptxas serialises its wgmma instructions. Either makes it much slower, and the
# compiler only mentions them in passing. The full report is left in OBJECT.ptxas.

for argument; do
  [ "$previous" = -o ] && object=$argument
  previous=$argument
done
report=${object:?the command has no -o}.ptxas

"$@" >"$report" 2>&1
status=$?

awk '
  /Function properties for/ { kernel = $NF }
  /[1-9][0-9]* bytes spill (stores|loads)/ { print "error: " kernel " spills registers:" $0; slow = 1; next }
  /\(C751[0-4]\)|wgmma.mma_async instructions are serialized/ { print "error: " $0; slow = 1; next }
  !/^ptxas info|bytes stack frame/ { print }
  END { exit slow }
' "$report" >&2 || status=1

[ "$status" -eq 0 ] || rm -f "$object"
exit "$status"
