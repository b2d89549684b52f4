from isoflop.cli.main import main

raise SystemExit(main())
