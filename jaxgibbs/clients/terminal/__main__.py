from jaxgibbs.clients.terminal import main

if __name__ == "__main__":
    raise SystemExit(main())
