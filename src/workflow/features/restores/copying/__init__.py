"""`recover --from-log`: one transaction that copies the damaged log's rows into the restored one."""
