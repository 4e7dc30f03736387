# The package's own functions, which need neither rjags nor JAGS.
source("common.R")
library(jaxgibbs)
begin <- function(...) jags.model(textConnection(code), data, n.chains = 2, quiet = TRUE, ...)
draw <- function(model, n = 5, ...) coda.samples(model, c("p", "gap"), n, ...)

set.seed(1)
model <- begin()
update(model, 500)
draws <- draw(model, 2001, thin = 2)
expect_posterior(draws)
stopifnot(inherits(draws, "mcmc.list"), identical(colnames(draws[[2]]), c("gap[2]", cells)),
          identical(attr(draws[[1]], "mcpar"), c(1502, 3500, 2)), model$iter() == 3500,
          identical(c(coef(model, 2)$p), unname(draws[[2]][1000, cells])), identical(model$data()$r, data$r + 0),
          setequal(unlist(list.samplers(model)), cells), identical(variable.names(model), c("gap", "p", "r")))

# A saved model goes on with the same draws, and its arrays hold them as coda's matrices do.
saveRDS(model, path <- tempfile())
draws <- draw(model, na.rm = FALSE)
arrays <- jags.samples(readRDS(path), c("p", "gap"), 5)
stopifnot(identical(dim(arrays$p), c(2L, 3L, iteration = 5L, chain = 2L)), identical(arrays$gap[1, 1, 1][[1]], NA_real_),
          identical(c(unclass(arrays$p)[2, 3, , 2]), c(draws[[2]][, "p[2,3]"])), is.na(draws[[1]][, "gap[1]"]))
means <- jags.samples(readRDS(path), c("p", "gap"), 5, type = c("mean", "variance"))
stopifnot(all.equal(c(unclass(means$mean$p)[, , 1]), unname(colMeans(draws[[1]][, cells]))),
          identical(dim(means$variance$gap), c(2L, chain = 2L)))
stopifnot(all.equal(c(summary(arrays$p, max)$stat), unname(apply(do.call(rbind, draws)[, cells], 2, max))),
          identical(dim(summary(arrays$p, quantile, c(0.1, 0.5, 0.9))$stat), c(3L, 2L, 3L)),
          length(capture.output(arrays$p)) == 4)
first <- dic.samples(model, 10)
second <- dic.samples(model, 10)
stopifnot(all.equal(sum(first - second), sum(first$deviance, first$penalty) - sum(second$deviance, second$penalty)),
          grepl("differ by", capture.output(first - second)))

# Seeds. Those in the initial values leave R's generator alone.
seeded <- function(seed, ...) {
  set.seed(seed)
  draw(begin(...))
}
own <- function(chain) list(.RNG.name = "base::Super-Duper", .RNG.seed = chain)
stopifnot(identical(seeded(1), seeded(1)), !identical(seeded(1), draw(begin())), identical(seeded(1, own), seeded(2, own)))
after <- runif(1)
set.seed(2)
stopifnot(after == runif(1))

# Conditions. The first model's compiled form has been dropped by now, so R must send its definition again.
fault <- caught(jags.model(textConnection(code), list(r = replace(data$r, 4, 30)), quiet = TRUE))
stopifnot(inherits(fault, "jaxgibbs_data_error"), fault$line == 2, fault$node == "r[2,2]", nzchar(fault$remedy),
          grepl("line 2", conditionMessage(fault)),
          inherits(caught(jags.model(textConnection("model { x ~ }"))), "jaxgibbs_syntax_error"),
          inherits(caught(jags.model(textConnection(code), list(r = "a"))), "jaxgibbs_data_error"),
          identical(jags.model(textConnection("model { k <- x }"), list(x = "0.5"), quiet = TRUE)$data()$x, 0.5),
          inherits(caught(begin(inits = list(list()))), "jaxgibbs_data_error"),
          inherits(caught(coda.samples(model, "q", 5)), "jaxgibbs_error"),
          inherits(caught(coda.samples(model, c("p", "gap", "q"), 5)), "jaxgibbs_model_warning"))

# An interrupt, here in the midst of sampling, leaves the model as it was.
model <- readRDS(path)
system(sprintf("(sleep 1; kill -INT %d) &", Sys.getpid()))
stopifnot(inherits(caught(update(model, 2e9)), "interrupt"), identical(draw(model, na.rm = FALSE), draws))

# This script runs with --interactive, so there is a bar.
stopifnot(any(grepl("*| 100%", capture.output(update(model, 1000)), fixed = TRUE)),
          !length(capture.output(update(model, 1000, progress.bar = "none"))), !isNamespaceLoaded("rjags"))
