from dagdispatch.cli import main

main(prog_name="dagdispatch")
