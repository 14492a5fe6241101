from fastsvdd.cli import start

start()
