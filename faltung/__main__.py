"""`python -m faltung` is the command line."""

from faltung.driver import main

if __name__ == "__main__":
    main(prog_name="faltung")
