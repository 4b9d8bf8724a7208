from tunery.cli.main import main

main()
