from hopd.host.main import main

main()
