# A child whose own child writes to the folder $1 until it is released, or for a minute.
cd "$1" || exit
echo $$ >> pids
sh -c '
    echo $$ >> pids
    left=3000
    while [ ! -e release ] && [ $((left -= 1)) -gt 0 ]; do
        printf . >> writes
        sleep 0.02
    done
' &
wait
