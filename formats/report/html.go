package report

// PageName is the web page that a conversion adds to its output. Package htmlreport renders it.
const PageName = "requant-report.html"
