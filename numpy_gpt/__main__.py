from numpy_gpt.cli.main import main

raise SystemExit(main())
