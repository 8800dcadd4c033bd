// Package htmlreport shows a report as a web page: the self-contained file in an output
// folder, and the same content for the web UI. Names and messages from a checkpoint
// reach a page only through html/template or textContent, and never enter a chart.
package htmlreport

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"fmt"
	"html/template"
	"sync"

	"github.com/dustin/go-humanize"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
)

// Style and Script are what a page that holds a Body or a Comparison must load.
var (
	//go:embed assets/report.css
	Style string
	//go:embed assets/report.js
	Script string
)

//go:embed templates
var templateFiles embed.FS

var templates = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("").Funcs(template.FuncMap{
		"number":  number,
		"percent": percent,
		"size":    func(bytes int64) job.ByteSize { return job.ByteSize(bytes) },
		"comma":   func(count int) string { return humanize.Comma(int64(count)) },
	}).ParseFS(templateFiles, "templates/*.html"))
})

// Result is what a page shows.
type Result struct {
	*report.Report
	Tensors []report.Tensor
	// NoTensors says why Tensors is missing.
	NoTensors string
	// Location is where the candidate can be loaded from. Without one, the page offers no snippet.
	Location string
}

// Marshal renders the page that is saved beside a report. It loads nothing, and holds no local path.
func Marshal(verdict *report.Report, tensors []report.Tensor) ([]byte, error) {
	result := Result{Report: verdict, Tensors: tensors}
	if verdict.Passed {
		result.Location = "./" + verdict.Candidate.Name
	}
	body, err := Body(result)
	if err != nil {
		return nil, err
	}
	page, err := render("standalone.html", map[string]any{
		"Report": verdict, "Body": body, "Style": template.CSS(Style), "Script": template.JS(Script),
		"Policy": "default-src 'none'; style-src " + digest(Style) + "; script-src " + digest(Script) +
			"; img-src data:; base-uri 'none'; form-action 'none'",
	})
	return []byte(page), err
}

// digest names an inline style or script in a Content-Security-Policy.
func digest(source string) string {
	sum := sha256.Sum256([]byte(source))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

// Body renders a result, for a page to hold.
func Body(result Result) (template.HTML, error) { return render("result.html", newResultView(result)) }

// Comparison renders two results side by side, as A and B.
func Comparison(a, b Result) (template.HTML, error) {
	return render("comparison.html", newComparisonView(a, b))
}

func render(name string, view any) (template.HTML, error) {
	var page bytes.Buffer
	if err := templates().ExecuteTemplate(&page, name, view); err != nil {
		return "", fmt.Errorf("rendering the report: %w", err)
	}
	return template.HTML(page.String()), nil
}
