#!/usr/bin/env bash
# Checks the result folders that differ between a commit and HEAD. Run it in the root of a checkout.
# Usage: check-changed.sh STRATA_BENCH BASE_COMMIT
set -euo pipefail

base=$(git rev-parse --verify "$2^{commit}")
folders=()
while IFS= read -r -d '' folder; do
  # A deleted folder and the indexes have nothing to check. A link goes to `check`, which refuses it.
  if [[ -d $folder || -L $folder ]]; then folders+=("$folder"); fi
done < <(git diff -z --name-only --no-renames "$base" HEAD -- bench/results | cut -z -d/ -f1-3 | sort -zu)

if ((${#folders[@]} == 0)); then
  echo "No result folder changed."
else
  "$1" check "${folders[@]}"
fi
