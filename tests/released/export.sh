#!/bin/bash
# Copies the released commit out of the history, and prints the folder.
set -euo pipefail
cd "$(dirname "$0")/../.."
commit=5d67d763a57ee460cc23a9fc6ae5e25a4ca65715
folder=$PWD/.tools/released

git cat-file -e "$commit" 2> /dev/null || {
  echo "This clone lacks the released commit $commit. Run: git fetch --unshallow" >&2
  exit 1
}
rm -rf "$folder"
mkdir -p "$folder"
git archive "$commit" api core docs hal-mock host | tar --extract --directory "$folder"
echo "$folder"
