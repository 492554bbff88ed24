#!/bin/sh
# Usage: check_ptxas.sh error|warning <compiler command with -Xptxas=-v and -o OBJECT>
#
# Reports a kernel that spills registers, or whose wgmma instructions ptxas serializes. Either makes it slower, and the
# compiler only mentions them in passing. The full report is left in OBJECT.ptxas.

severity=$1
shift
for argument; do
  [ "$previous" = -o ] && object=$argument
  previous=$argument
done
report=${object:?the command has no -o}.ptxas

"$@" >"$report" 2>&1
status=$?

awk -v severity="$severity" '
  /Function properties for/ { kernel = $NF }
  /[1-9][0-9]* bytes spill (stores|loads)/ { print severity ": " kernel " spills registers:" $0; slow = 1; next }
  /\(C751[0-4]\)|wgmma.mma_async instructions are serialized/ { print severity ": " $0; slow = 1; next }
  !/^ptxas info|bytes stack frame/ { print }
  END { exit slow && severity == "error" }
' "$report" >&2 || status=1

[ "$status" -eq 0 ] || rm -f "$object"
exit "$status"
