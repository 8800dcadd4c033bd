package job

import (
	"errors"
	"testing"
)

func TestTargetGoesOnlyWithWhatCanMeetIt(t *testing.T) {
	for keys, flag := range map[string]string{
		`"to": "nf4", "target-kl": 0.1, "calibration": "text", "calibration_samples": 4`: "",
		`"to": "awq", "target_kl": 0.1, "awq_stages": "none", "calibration": "text"`:     "",
		`"to": "awq", "target_kl": 0.1, "max_kl": 0.1, "tune": 5`:                        "",
		`"to": "fp8", "calibration": "text"`:                                             "calibration",
		`"to": "nf4", "target_kl": 0.1, "calibration_samples": -1`:                       "calibration-samples",
		`"to": "fp8", "target_kl": 0.1`:                                                  "target-kl",
		`"to": "nf4", "target_kl": 0`:                                                    "target-kl",
		`"to": "nf4", "target_kl": 0.1, "validate": "weights"`:                           "target-kl",
		`"to": "nf4", "target_kl": 0.1, "max_kl": 0.05`:                                  "max-kl",
	} {
		_, err := accept(`{"source": "a", "output": "b", ` + keys + `}`)
		if usage, found := errors.AsType[*UsageError](err); (err == nil) != (flag == "") || found && usage.Flag != flag {
			t.Errorf("%s gives %v, want a fault in %q", keys, err, flag)
		}
	}
}
