\name{coda.samples}
\alias{coda.samples}
\alias{jags.samples}
\alias{dic.samples}
\title{Draw from the Posterior}
\description{These functions run a model on, and give what their namesakes in \pkg{rjags} give.}
\usage{
coda.samples(model, variable.names = NULL, n.iter, thin = 1, na.rm = TRUE, ...)
jags.samples(model, variable.names, n.iter, thin = 1, type = "trace",
  force.list = FALSE, ...)
dic.samples(model, n.iter, thin = 1, type = "pD", ...)
}
\arguments{
  \item{model}{From \code{\link{jags.model}}.}
  \item{variable.names}{Variables, parts such as \code{"b[2:3]"}, \code{"deviance"}, \code{"pD"}, or with the type
    \code{"mean"} also \code{"popt"} and \code{"WAIC"}. An unknown name is a warning. Each new set of names costs one compilation.}
  \item{n.iter, thin}{Each chain runs \code{n.iter} iterations and keeps one in \code{thin}.}
  \item{na.rm}{Whether to leave out the cells of an array that the model does not define.}
  \item{type}{For \code{jags.samples}, \code{"trace"}, \code{"mean"} or \code{"variance"}: one, or one for each name. For
    \code{dic.samples}, the penalty \code{"pD"} or \code{"popt"}, which needs two or more chains.}
  \item{force.list}{Whether to nest the result by type even if there is only one.}
  \item{...}{\code{progress.bar = "none"} hides the bar.}
}
\details{
  A warning of class \code{jaxgibbs_convergence_warning} reports an R-hat above 1.1, divergences, and unknowns that never
  moved.
}
\value{
  \code{coda.samples} gives an \code{mcmc.list} for the package \pkg{coda}. \code{jags.samples} gives an array for each
  name, with the axes of the variable, the iterations of a trace, and the chains. \code{dic.samples} gives a list with the
  mean \code{deviance} and the \code{penalty} of each observed node.

  \code{summary(x, FUN)$stat} applies a function to the draws of each cell of such an array. Subtracting two results of
  \code{dic.samples} compares their models.
}
