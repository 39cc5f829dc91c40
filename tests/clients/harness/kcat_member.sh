#!/usr/bin/env bash
# A group member, as harness/group.py describes it, with the kcat command.
set -euo pipefail

# kcat takes over this process, and leaves on a signal rather than at the end of its input.
{
  cat >/dev/null
  kill $$ 2>/dev/null
} <&0 &
exec kcat -q -u -b "$2" -X "client.id=$1" -X auto.offset.reset=earliest -f "$1 read %o %t-%p\n" -G "$3" "$4"
