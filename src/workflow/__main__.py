from workflow.cli.main import start

start()
