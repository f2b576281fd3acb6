# worktree.sh work ID: let the agent work on a branch and in a worktree of its own, and commit.
# worktree.sh merge ID: merge that branch into the one that the repository has checked out.
set -euo pipefail
repo=$(realpath "$DAGDISPATCH_PARAM_REPO")
branch="agents/$DAGDISPATCH_RUN_ID/$2"
tree="$DAGDISPATCH_RUN_DIR/$2"

# Git can trip over a worktree that another task is adding or removing at that very moment.
patiently() { "$@" || { sleep 1; "$@"; } || { sleep 3; "$@"; }; }

if [ "$1" = work ]; then
  agent=$(realpath "$(command -v "$DAGDISPATCH_PARAM_AGENT")")
  # A retry starts afresh, from all that has been merged by now.
  if [ -e "$tree" ]; then patiently git -C "$repo" worktree remove --force "$tree"; fi
  patiently git -C "$repo" worktree add --quiet -B "$branch" "$tree" HEAD
  cd "$tree"
  "$agent"
  git add --all
  git diff --cached --quiet || git commit --quiet --message "$DAGDISPATCH_TASK_TITLE"
else
  cd "$repo"
  git merge --quiet --no-ff --message "Merge: $DAGDISPATCH_TASK_TITLE" "$branch" ||
    { git merge --abort; exit 1; }
  patiently git worktree remove --force "$tree"
  patiently git branch --quiet --delete "$branch"
fi
