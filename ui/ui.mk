.PHONY: test-ui bench-ui

# Needs Chromium: on PATH, or named by CHROMIUM. With SCREENSHOTS=DIR it saves each page, light, dark and narrow.
test-ui: build ## Test the pages in a browser
	REQUANT=$(abspath bin/requant) $(GO) test -tags browser -count=1 -timeout 10m ./ui/browsertest

bench-ui: build ## Time the pages and the report
	REQUANT=$(abspath bin/requant) $(GO) test -tags browser -run '^$$' -bench . ./ui ./ui/browsertest ./formats/report/htmlreport
