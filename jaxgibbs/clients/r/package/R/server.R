# The Python process of this R process, and one exchange with it. server.py describes the protocol.

server <- new.env()

python <- function() {
  chosen <- Sys.getenv("JAXGIBBS_PYTHON")
  record <- system.file("python", package = "jaxgibbs", lib.loc = own_library())
  if (!nzchar(chosen) && nzchar(record)) chosen <- readLines(record, encoding = "UTF-8")[1]
  if (!nzchar(chosen) || !(file.exists(chosen) || nzchar(Sys.which(chosen)))) {
    fail("process", "the Python of jaxgibbs was not found ", dQuote(chosen, FALSE),
         ".\nRun `jaxgibbs install-r` again, or set JAXGIBBS_PYTHON.")
  }
  chosen
}

own_library <- function() dirname(getNamespaceInfo("jaxgibbs", "path"))

# R reuses the number of a closed connection, so only its identifier tells whether this is still ours.
pipe_is_open <- function() {
  !is.null(server$pipe) && as.integer(server$pipe) %in% getAllConnections() &&
    identical(attr(getConnection(server$pipe), "conn_id"), attr(server$pipe, "conn_id"))
}

need_server <- function() {
  if (identical(server$pid, Sys.getpid()) && pipe_is_open() && dir.exists(server$folder)) return()
  stop_server()
  folder <- tempfile("jaxgibbs", tempdir(check = TRUE))
  command <- paste(shQuote(python()), "-P -m jaxgibbs.clients.r.server", shQuote(folder), Sys.getpid(),
                   ">", shQuote(file.path(folder, "log")), "2>&1")
  # In the background, so that closing the pipe never waits. Windows' shell strips one pair of quotes.
  form <- if (.Platform$OS.type == "unix") "exec 3<&0; %s <&3 3<&- &" else '"%s"'
  dir.create(folder, mode = "0700")
  server$pipe <- pipe(sprintf(form, command), "wb")
  server$folder <- folder
  server$pid <- Sys.getpid()
}

stop_server <- function() {
  if (identical(server$pid, Sys.getpid())) {
    if (pipe_is_open()) {
      send("q")
      try(suppressWarnings(close(server$pipe)), silent = TRUE)
    }
    unlink(server$folder, recursive = TRUE)
  } else {
    server$inherited <- c(server$inherited, list(server$pipe))  # a fork leaves its parent's pipe alone
  }
  server$pipe <- server$folder <- server$pid <- NULL
}

# FALSE if the process has gone. The padding overfills C's buffer, which would otherwise hide the failure.
send <- function(letter = "") {
  tryCatch({
    writeBin(c(charToRaw(letter), raw(8192)), server$pipe)
    TRUE
  }, error = function(e) FALSE, warning = function(w) FALSE)
}

report_death <- function() {
  log <- file.path(server$folder, "log")
  said <- if (file.exists(log)) utils::tail(readLines(log, warn = FALSE), 20)
  fail("process", "the Python process of jaxgibbs has ended, perhaps for lack of memory.\n",
       "Your models are as they were before this call, and the next call starts a new process.",
       if (length(said)) paste(c("\nIts last words were:", said), collapse = "\n"))
}

# An interrupt or a failure ends the process, which holds nothing that R does not have.
exchange <- function(request, progress) {
  need_server()
  path <- function(name) file.path(server$folder, name)
  bar <- progress_bar(if (progress) path("progress"))
  answered <- FALSE
  on.exit({
    bar$close(answered)
    if (answered) unlink(path(c("request", "reply", "progress"))) else stop_server()
  })
  request$version <- unname(getNamespaceVersion("jaxgibbs"))
  with_file(path("request"), "wb", function(file) serialize(request, file, xdr = FALSE, version = 2))
  alive <- send("r")
  waited <- probed <- 0
  while (!file.exists(path("reply"))) {
    if (!alive) report_death()
    pause <- min(0.001 + waited / 50, 0.02)
    Sys.sleep(pause)
    waited <- waited + pause
    if (waited > probed + 0.25) {
      probed <- waited
      alive <- send()
      bar$refresh()
    }
  }
  bar$refresh()
  reply <- with_file(path("reply"), "rb", unserialize)
  answered <- TRUE
  reply
}

with_file <- function(path, mode, action) {
  connection <- file(path, mode, raw = TRUE)
  on.exit(close(connection))
  action(connection)
}

# One bar for warm-up and one for sampling, with rjags' characters. It follows a file, or nothing if that is NULL.
progress_bar <- function(path) {
  bar <- stage <- NULL
  finish <- function(complete) {
    if (is.null(bar)) return()
    if (complete) utils::setTxtProgressBar(bar, 1)
    close(bar)
  }
  refresh <- function() {
    if (is.null(path) || !file.exists(path)) return()
    now <- readLines(path)
    if (!identical(now[1], stage)) {
      finish(TRUE)
      stage <<- now[1]
      bar <<- utils::txtProgressBar(char = if (stage == "warm-up") "+" else "*", width = 50, style = 3)
    }
    utils::setTxtProgressBar(bar, as.numeric(now[2]))
  }
  list(refresh = refresh, close = finish)
}

condition <- function(fields, type) {
  classes <- c(paste("jaxgibbs", fields$kind, type, sep = "_"), paste0("jaxgibbs_", type), type, "condition")
  structure(c(fields[names(fields) != "kind"], list(call = NULL)), class = classes)
}

fail <- function(kind, ...) stop(condition(list(kind = kind, message = paste0(...)), "error"))

# The reply's value, after its warnings and its error have been signalled.
value_of <- function(reply, advice = NULL) {
  for (fields in reply$warnings) warning(condition(fields, "warning"))
  if (!is.null(reply$error)) {
    reply$error$message <- paste(c(reply$error$message, advice), collapse = "\n")
    stop(condition(reply$error, "error"))
  }
  reply$value
}
