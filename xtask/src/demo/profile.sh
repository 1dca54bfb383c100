# shellcheck shell=bash
unset BASH_ENV
cd || exit
PATH=${HOME%/*}/bin:$PATH
PS1="$LAB_NODE# "
