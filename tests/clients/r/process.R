# The life of the Python process. A syntax error shows that it answers, and spares it the import of JAX.
source("common.R")
answer <- function() class(caught(jaxgibbs::jags.model(textConnection("model { x ~ }"))))[1]
pid <- function() as.integer(readLines(file.path(jaxgibbs:::server$folder, "pid")))

for (attempt in 1:3) {  # R treats only the first broken pipe as a signal
  stopifnot(answer() == "jaxgibbs_syntax_error")
  tools::pskill(pid(), tools::SIGKILL)
  stopifnot(answer() == "jaxgibbs_process_error")
}

stopifnot(answer() == "jaxgibbs_syntax_error")
closeAllConnections()
other <- file(tempfile(), "w+")  # it takes the number that the pipe had
stopifnot(answer() == "jaxgibbs_syntax_error", !length(readLines(other)))

first <- pid()
forked <- parallel::mccollect(parallel::mcparallel(if (answer() == "jaxgibbs_syntax_error") pid()))[[1]]
stopifnot(forked != first, answer() == "jaxgibbs_syntax_error", pid() == first,
          !grepl("socket", Sys.readlink(Sys.glob(sprintf("/proc/%d/fd/*", first)))))

# R dies without warning, while another process still holds the pipe.
cat("servers", first, forked, "\n")
flush(stdout())
system("sleep 20 > /dev/null 2>&1 &")
tools::pskill(Sys.getpid(), tools::SIGKILL)
