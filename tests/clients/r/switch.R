# use_jaxgibbs(), in this process and in every kind of worker.
source("common.R")
suppressPackageStartupMessages(library(rjags))
by_jags <- jags.model(textConnection("model { x ~ dnorm(0, 1) }"), quiet = TRUE)
earlier <- parallel::makeCluster(1)

# What R2jags does: it keeps its own copy of update.jags.
copy <- attach(list(.update.jags = rjags:::update.jags), name = "copier")

set.seed(1)
jaxgibbs::use_jaxgibbs()
model <- jags.model(textConnection(code), data, n.chains = 2, n.adapt = 0, quiet = TRUE)
stopifnot(identical(class(model), "jags"), !adapt(model, 0), adapt(model, 100, end.adaptation = TRUE))
update(model, 100)
copy$.update.jags(model, n.iter = 100, n.thin = 1, by = 2, progress.bar = "none")
draws <- rjags::coda.samples(model, c("p", "gap"), 1000)
expect_posterior(draws)
stopifnot(start(draws) == 301, nrow(summary(draws)$statistics) == 7, identical(dim(coef(model)$p), 2:3),
          identical(varnames(as.mcmc.list(jags.samples(model, c("p", "gap"), 10)$p)), cells),
          identical(names(dic.samples(model, 10)$penalty), sprintf("r[%d,%d]", rep(1:2, each = 3), 1:3)))

# JAGS's own models stay with it, and it accepts our state.
update(by_jags, 10)
stopifnot(niter(coda.samples(by_jags, "x", 10)) == 10, by_jags$iter() == 20)
state <- model$state(internal = TRUE)

# The class of a syntax error tells which sampler a process has.
sampler <- function(...) {
  fault <- tryCatch(rjags::jags.model(textConnection("model { x ~ }")), error = identity)
  if (inherits(fault, "jaxgibbs_syntax_error")) "jaxgibbs" else "JAGS"
}
in_new_process <- function() {
  writeLines(c("sampler <-", deparse(sampler), "cat(sampler())"), script <- tempfile())
  system2(file.path(R.home("bin"), "Rscript"), c("--vanilla", script), stdout = TRUE)
}
later <- parallel::makeCluster(1)
everywhere <- function() unlist(c(sampler(), parallel::clusterCall(earlier, sampler), parallel::parLapply(later, 1, sampler),
                                  parallel::mclapply(1:2, sampler, mc.cores = 2), in_new_process()))
stopifnot(identical(everywhere(), rep("jaxgibbs", 6)))

detach("package:rjags", unload = TRUE)
suppressPackageStartupMessages(library(rjags))
refusal <- tryCatch(jags.model(textConnection("model { x ~ dnowhere(1) }"), quiet = TRUE), error = conditionMessage)
stopifnot(grepl("use_jaxgibbs(FALSE)", refusal, fixed = TRUE))
load.module("wiener")
stopifnot(inherits(try(load.module("nowhere"), silent = TRUE), "try-error"))

jaxgibbs::use_jaxgibbs(FALSE)
stopifnot(identical(everywhere(), rep("JAGS", 6)), environmentName(environment(copy$.update.jags)) == "rjags",
          inherits(caught(update(model, 1)), "jaxgibbs_error"))
continued <- jags.model(textConnection(code[-3]), data, state, n.chains = 2, n.adapt = 0, quiet = TRUE)
stopifnot(identical(continued$state()[[2]]$p, state[[2]]$p))
parallel::stopCluster(earlier)
parallel::stopCluster(later)
