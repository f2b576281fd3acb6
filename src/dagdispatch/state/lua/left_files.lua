-- Say that a task has left files in its run's folder on one disk.
-- KEYS: the run's meta, the run's disks
-- ARGV: the disk and the task, with a space between
even_if_full(KEYS[1])
if call('EXISTS', KEYS[1]) == 1 then call('ZADD', KEYS[2], 0, ARGV[1]) end
